//! What waits for what.

use crate::rig::Busy;
use crate::*;

/// Where a defined buffer's memory is.
fn address(buffer: &Buffer) -> Result<u64> {
    let usage = buffer.usage()?;
    let input = usage.input()?;
    match buffer.device().cuda_ordinal() {
        Some(_) => input.device_ptr(),
        None => Ok(input.bytes()?.as_ptr().addr() as u64),
    }
}

on_every_device! {
    fn the_host_runs_ahead_and_cells_resolve_when_the_device_gets_there(rig) {
        let one = rig.first.copy_from(&[1u32; 40])?;
        let busy = Busy::reading(&one)?;
        let mut sum = rig.scaled(&one, 0)?;
        for _ in 0..20 {
            sum = rig.add(sum, &one)?;
        }
        let elsewhere = rig.scaled(&sum.copy_to(&rig.second)?, 2)?;
        let read = sum.start_read([0u32; 40]);
        pause();
        assert!(is_pending(&sum) && is_pending(&elsewhere) && !read.token().is_resolved());
        drop(busy);
        assert_eq!(read.wait()?, [20; 40]);
        assert_eq!(values(&elsewhere), [40; 40]);
        Ok(())
    }

    fn copies_in_and_out_go_on_beside_an_execution(rig) {
        let x = rig.first.copy_from(&[1u32])?;
        let _busy = Busy::reading(&x)?;
        let next = rig.first.copy_from(&[2u32])?;
        assert_eq!([values(&x), values(&next)], [[1], [2]]);
        assert_eq!(values(&rig.scaled(&next.copy_to(&rig.second)?, 2)?), [4]);
        Ok(())
    }

    fn a_donation_reuses_the_memory_after_every_earlier_reader(rig) {
        let (x, one) = (rig.first.copy_from(&[5u32; 8])?, rig.first.copy_from(&[1u32; 8])?);
        let before = address(&x)?;
        let read = x.start_read([0u32; 8]);
        let mut readers = vec![rig.scaled(&x, 1)?];
        for place in rig.places() {
            readers.push(x.copy_to(place)?);
        }
        let usage = x.usage()?;
        let sum = rig.add(&x, &one)?;
        assert!(x.to_vec::<u32>().is_err());
        pause();
        assert!(is_pending(&sum));
        drop(usage);
        assert_eq!((values(&sum), address(&sum)?), (vec![6; 8], before));
        assert_eq!(read.wait()?, [5; 8]);
        readers.iter().for_each(|reader| assert_eq!(values(reader), [5; 8]));
        Ok(())
    }

    fn an_external_reference_pins_the_memory(rig) {
        let (x, one) = (rig.first.copy_from(&[5u32])?, rig.first.copy_from(&[1u32])?);
        let reference = x.external_ref()?;
        assert!(rig.add(&x, &one).is_err() && x.release().is_err());
        drop(reference);
        let sum = rig.add(&x, &one)?;
        assert_eq!(values(&sum), [6]);

        let _reference = sum.external_ref()?;
        drop((sum, one));
        eventually("only the pinned buffer is left", || rig.first.memory_stats().in_use == 4);
        pause();
        assert_eq!(rig.first.memory_stats().in_use, 4);
        Ok(())
    }

    fn a_release_waits_for_the_last_use(rig) {
        let x = rig.first.copy_from(&[5u32])?;
        let busy = Busy::reading(&x)?;
        let released = x.start_release()?.expect("it is live");
        pause();
        assert!(!released.token().is_resolved());
        drop(busy);
        drop(released.wait()?);
        eventually("it is freed", || rig.first.memory_stats().in_use == 0);
        Ok(())
    }

    fn an_error_takes_the_path_of_the_data_and_spares_the_rest(rig) {
        let (x, writer) = rig.first.allocate(shape("u32[1]"))?;
        let sound = rig.first.copy_from(&[1u32])?;
        let doubled = rig.scaled(&x, 2)?;
        let sum = rig.add(rig.scaled(&sound, 1)?, &doubled)?;
        let copies: Vec<_> = rig.places().into_iter().map(|place| sum.copy_to(place)).collect();
        writer.fail(Error::other("boom"));
        for copy in copies {
            assert_fails(rig.scaled(&copy?, 1)?.to_vec::<u32>(), ErrorKind::Other, "boom");
        }
        assert_eq!(values(&rig.scaled(&sound, 3)?), [3]);
        Ok(())
    }
}

on_gpus! {
    fn a_copy_that_waits_holds_up_no_other(rig) {
        let (x, y) = (rig.first.copy_from(&[1u32])?, rig.first.copy_from(&[2u32])?);
        let busy = Busy::reading(&x)?;
        let late = rig.scaled(&x, 3)?;
        let [infeed, outfeed] = [rig.runtime.infeeds(), rig.runtime.outfeeds()].map(|it| &it[0]);
        outfeed.push(&late)?;
        let (overwritten, mut writer) = x.donate()?.commit();
        writer.output()?.copy_from(&[4u32])?;
        writer.finish();

        infeed.push_slice(y.shape(), &[5u32])?;
        assert_eq!([values(&y), values(&infeed.pop()?.unwrap())], [[2], [5]]);
        assert!(is_pending(&overwritten));
        drop(busy);
        assert_eq!([values(&outfeed.pop()?.unwrap()), values(&overwritten)], [[3], [4]]);
        Ok(())
    }

    fn a_closure_that_fails_after_launching_keeps_its_memory_until_the_kernel_is_done(rig) {
        let kernel = rig.kernel(&rig.first).unwrap();
        for panics in [false, true] {
            let x = rig.first.copy_from(&[1u32; 8])?;
            let execution = rig.first.execute("half").read(&x).output(x.shape());
            let failed = execution.launch(move |launch: &cuda::Launch| {
                let (x, out) = (launch.inputs()[0].ptr(), launch.outputs()[0].ptr());
                kernel.launch(launch.stream().as_raw(), out, x, 9, 8)?;
                assert!(!panics, "boom");
                Err::<(), _>(Error::other("boom"))
            })?;
            drop(x);
            assert!(failed.ready()?.wait().unwrap_err().to_string().contains("boom"));
            drop(failed);
            let next = [rig.first.copy_from(&[2u32; 8])?, rig.first.copy_from(&[3u32; 8])?];
            assert_eq!(next.each_ref().map(values), [[2; 8], [3; 8]]);
        }
        Ok(())
    }
}
