//! Infeed and outfeed.

use crate::rig::Busy;
use crate::*;

fn pop(feed: &Feed) -> Result<Buffer> {
    Ok(feed.pop()?.expect("the feed has ended"))
}

/// Sends `steps` batches through small feeds and a kernel, on three threads, and checks what comes out.
pub(crate) fn stream(rig: &Rig, steps: u32) -> Result<()> {
    let batch = shape("u32[16]");
    let infeed = Feed::infeed(&rig.first).budget(3 * 64).build()?;
    let outfeed = Feed::outfeed(&rig.first).budget(3 * 64).build()?;
    let load = || {
        for step in 0..steps {
            let mut slot = infeed.reserve(&batch)?;
            slot.view::<&mut [u32]>()?.fill(step);
            slot.push()?;
        }
        Ok(())
    };
    let compute = || {
        while let Some(batch) = infeed.pop()? {
            outfeed.push(&rig.scaled(&batch, 2)?)?;
        }
        Ok(())
    };
    let check = || {
        for step in 0..steps {
            assert_eq!(*pop(&outfeed)?.view::<u32>()?, [2 * step; 16]);
        }
        outfeed.pop().map(|end| assert!(end.is_none()))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| infeed.close_after(load));
        scope.spawn(|| infeed.close_after(|| outfeed.close_after(compute)));
        outfeed.close_after(check)
    })
}

on_every_device! {
    fn batches_come_through_in_order(rig) {
        stream(&rig, 50)
    }

    fn the_next_batch_arrives_and_the_last_result_leaves_during_a_step(rig) {
        let (infeed, outfeed) = (&rig.runtime.infeeds()[0], &rig.runtime.outfeeds()[0]);
        let item = shape("u32[2]");
        infeed.push_slice(&item, &[1u32, 2])?;
        let current = pop(infeed)?;
        let last = rig.scaled(&current, 2)?;
        last.ready()?.wait()?;

        let _step = Busy::reading(&current)?;
        infeed.push_slice(&item, &[3u32, 4])?;
        let next = pop(infeed)?;
        next.ready()?.wait()?;
        outfeed.push(&last)?;
        let result = pop(outfeed)?;
        assert_eq!(*result.view::<u32>()?, [2, 4]);
        assert_eq!(next.memory_space(), current.memory_space());
        assert_eq!(result.memory_space() == MemorySpace::Pinned, rig.first.pinned().is_some());
        Ok(())
    }

    fn a_full_feed_blocks_until_the_device_is_done_with_an_item(rig) {
        let (infeed, item) = (Feed::infeed(&rig.first).budget(64).build()?, shape("u32[16]"));
        infeed.push_slice(&item, &[1u32; 16])?;
        let batch = pop(&infeed)?;
        let busy = Busy::reading(&batch)?;
        let doubled = rig.scaled(&batch, 2)?;
        drop(batch);
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| infeed.push_slice(&item, &[5u32; 16]));
            eventually("the sender blocks", || infeed.stats().blocked_senders == 1);
            pause();
            assert!(!sender.is_finished());
            drop(busy);
            sender.join().unwrap()
        })?;
        assert_eq!([values(&doubled), values(&pop(&infeed)?)], [[2; 16], [5; 16]]);
        Ok(())
    }

    fn a_donated_item_gives_its_room_back(rig) {
        let (infeed, item) = (Feed::infeed(&rig.first).budget(64).build()?, shape("u32[16]"));
        let one = rig.first.copy_from(&[1u32; 16])?;
        let mut sums = Vec::new();
        for step in 0..4u32 {
            infeed.push_slice(&item, &[step; 16])?;
            sums.push(rig.add(pop(&infeed)?, &one)?);
        }
        for (sum, expected) in sums.iter().zip(1..) {
            assert_eq!(values(sum), [expected; 16]);
        }
        Ok(())
    }

    fn tuples_and_buffers_from_anywhere_pass_through_either_feed(rig) {
        let pair = shape("(u32[2], u8[3])");
        for feed in [&rig.runtime.infeeds()[0], &rig.runtime.outfeeds()[0]] {
            let mut slot = feed.reserve(&pair)?;
            let (words, bytes) = slot.view::<(&mut [u32], &mut [u8])>()?;
            words.fill(1);
            bytes.fill(2);
            slot.push()?;
            let item = pop(feed)?;
            for place in rig.places() {
                feed.push(&item.copy_to(place)?)?;
                let again = pop(feed)?;
                assert_eq!(again.leaf(0)?.to_vec::<u32>()?, [1; 2]);
                assert_eq!(again.leaf(1)?.to_vec::<u8>()?, [2; 3]);
            }
        }
        Ok(())
    }

    fn a_failed_result_fails_only_its_own_item(rig) {
        let outfeed = &rig.runtime.outfeeds()[0];
        let (x, writer) = rig.first.allocate(shape("u32[1]"))?;
        outfeed.push(&rig.scaled(&x, 2)?)?;
        outfeed.push(&rig.first.copy_from(&[3u32])?)?;
        writer.fail(Error::other("boom"));
        assert_fails(outfeed.pop(), ErrorKind::Other, "boom");
        assert_eq!(values(&pop(outfeed)?), [3]);
        Ok(())
    }

    fn a_feed_may_be_dropped_with_items_on_their_way(rig) {
        let item = shape("u32[16]");
        let (infeed, outfeed) = (Feed::infeed(&rig.first).build()?, Feed::outfeed(&rig.first).build()?);
        for _ in 0..3 {
            infeed.push_slice(&item, &[1u32; 16])?;
        }
        let batch = pop(&infeed)?;
        outfeed.push(&batch)?;
        drop((infeed, outfeed));
        assert_eq!(values(&batch), [1; 16]);
        Ok(())
    }
}

#[test]
fn a_steady_stream_asks_the_driver_for_no_more_memory_or_events() {
    cuda_stand_in::run(|| {
        stream(&Rig::cuda([0, 1]).unwrap(), 150).unwrap();
        for call in ["cuMemAlloc_v2", "cuMemHostAlloc", "cuEventCreate"] {
            assert!(
                control::count(call) < 40,
                "{} calls of {call}",
                control::count(call)
            );
        }
    });
}

on_every_device! {
    fn the_leaves_of_an_item_part_ways_and_keep_their_room(rig) {
        let (infeed, pair) = (Feed::infeed(&rig.first).build()?, shape("(u32[16], u32[32])"));
        let mut slot = infeed.reserve(&pair)?;
        let (first, second) = slot.view::<(&mut [u32], &mut [u32])>()?;
        first.fill(1);
        second.fill(2);
        slot.push()?;
        let item = infeed.pop()?.unwrap();
        let usage = item.usage()?;
        let refused = item.into_leaves().unwrap_err();
        assert_eq!(refused.error.kind(), ErrorKind::InvalidState);
        drop(usage);

        let [first, second] = refused.value.into_leaves()?.try_into().unwrap();
        assert_eq!((values(&first), infeed.stats().held), (vec![1; 16], 192));
        drop(first);
        eventually("one leaf is left", || infeed.stats().held == 128);
        assert_eq!(values(&rig.scaled(&second, 2)?), [4; 32]);

        let (undefined, _writer) = rig.first.allocate(pair)?;
        assert_fails(undefined.into_leaves(), ErrorKind::InvalidState, "not defined");
        second.delete();
        assert_fails(second.into_leaves(), ErrorKind::InvalidState, "deleted");
        Ok(())
    }
}
