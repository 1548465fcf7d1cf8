//! Random programs over every memory space, checked against plain arithmetic.

use fastrand::Rng;

use crate::*;

/// All buffers have one size, so that each takes the memory that another has just left.
const LEN: usize = 8;

fn run(rig: &Rig, random: &mut Rng) -> Result<()> {
    let (places, item) = (rig.places(), Shape::of::<u32>([LEN])?);
    let infeeds = [
        Feed::infeed(&rig.first).build()?,
        Feed::infeed(&rig.second).build()?,
    ];
    let outfeed = Feed::outfeed(&rig.first).build()?;
    // Each buffer goes with the value that all its elements should have.
    let mut live: Vec<(Buffer, u32)> = Vec::new();
    let (mut reads, mut fed_out) = (Vec::new(), Vec::new());
    for _ in 0..150 {
        let (place, number) = (places[random.usize(..places.len())], random.u32(..));
        if live.len() < 3 {
            let infeed = &infeeds[random.usize(..2)];
            infeed.push_slice(&item, &[number; LEN])?;
            live.push((infeed.pop()?.unwrap(), number));
            live.push((place.copy_from(&[!number; LEN])?, !number));
        }
        let (x, value) = live.swap_remove(random.usize(..live.len()));
        match random.u8(..8) {
            0 => live.push((rig.scaled(&x, number)?, value.wrapping_mul(number))),
            1 => live.push((x.copy_to(place)?, value)),
            2 => reads.push((x.start_read([0u32; LEN]), value)),
            3 => fed_out.push(outfeed.push(&x).map(|()| value)?),
            4 | 5 => {
                let (y, other) = &live[random.usize(..live.len())];
                let sum = rig.add(&x, &y.copy_to(x.device())?)?;
                live.push((sum, value.wrapping_add(*other)));
                continue;
            }
            6 if random.u8(..4) == 0 => assert_eq!(values(&x), [value; LEN]),
            _ => continue,
        }
        live.push((x, value));
    }
    for (read, value) in reads {
        assert_eq!(read.wait()?, [value; LEN]);
    }
    for value in fed_out {
        assert_eq!(values(&outfeed.pop()?.unwrap()), [value; LEN]);
    }
    for (buffer, value) in live {
        assert_eq!(values(&buffer), [value; LEN]);
    }
    Ok(())
}

#[test]
fn random_programs_match_when_every_free_goes_to_the_driver() {
    on_stand_in(|mut rig| {
        let unpooled = |ordinal| {
            Device::cuda(rig.runtime.spawner())
                .ordinal(ordinal)
                .idle_limit(0)
                .build()
        };
        (rig.first, rig.second) = (unpooled(0)?, unpooled(1)?);
        run(&rig, &mut Rng::with_seed(3))?;
        assert!(control::count("cuMemFree_v2") > 20);
        Ok(())
    });
}

on_every_device! {
    fn random_programs_on_several_threads_match_their_model(rig) {
        let rig = &rig;
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|seed| scope.spawn(move || run(rig, &mut Rng::with_seed(seed))));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }
}
