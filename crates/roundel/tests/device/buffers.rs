//! Getting data in, across and out.

use roundel::tensor::{I4, U4};

use crate::*;

on_every_device! {
    fn data_of_any_size_comes_back(rig) {
        for len in [0, 1, 1001, 300_000] {
            let data: Vec<u32> = (0..len).collect();
            let shape = Shape::of::<u32>([data.len()])?;
            let copied = rig.first.copy_from(&data)?;
            let later = rig.first.import(&shape).start_copy(data.clone())?;
            let shared = rig.first.import(&shape).share(data.clone())?;
            assert!(later.host.wait()? == data);
            for buffer in [&copied, &later.buffer, &shared.buffer] {
                assert!(values(buffer) == data);
            }
        }
        Ok(())
    }

    fn the_source_of_a_copy_may_be_reused_at_once(rig) {
        let mut data = [0u32; 64];
        let mut buffers = Vec::new();
        for value in 0..8 {
            data.fill(value);
            buffers.push(rig.first.copy_from(&data)?);
        }
        for (value, buffer) in (0..).zip(&buffers) {
            assert_eq!(values(buffer), [value; 64]);
        }
        Ok(())
    }

    fn a_result_is_copied_between_any_two_spaces(rig) {
        let mut copies = Vec::new();
        for from in rig.places() {
            for to in rig.places() {
                let tag = copies.len() as u32;
                let copy = rig.scaled(&from.copy_from(&[1, tag])?, 3)?.copy_to(to)?;
                let expected = match to.cuda_ordinal() {
                    Some(_) => MemorySpace::Device,
                    None if rig.first.pinned().is_none() || std::ptr::eq(to, &rig.host) => MemorySpace::Host,
                    None => MemorySpace::Pinned,
                };
                assert_eq!(copy.memory_space(), expected);
                copies.push((rig.scaled(&copy, 2)?, tag));
            }
        }
        for (copy, tag) in copies {
            assert_eq!(values(&copy), [6, 6 * tag]);
        }
        Ok(())
    }

    fn a_result_is_read_back_whole_or_raw(rig) {
        let result = rig.scaled(&rig.first.copy_from(&[1u32, 2, 3])?, 2)?;
        let whole = result.start_read([0u32; 3]);
        let bytes = result.start_read_bytes([0; 12]);
        let raw = result.start_read_raw(4, [0; 4]);
        assert!(result.start_read_raw(9, [0; 4]).wait().is_err());
        drop(result);
        assert_eq!(whole.wait()?, [2, 4, 6]);
        assert_eq!(bytes.wait()?, bytemuck::cast::<_, [u8; 12]>([2u32, 4, 6]));
        assert_eq!(raw.wait()?, 4u32.to_ne_bytes());
        Ok(())
    }

    fn strided_dynamic_and_packed_arrays_keep_their_form(rig) {
        let transposed = rig.first.import(shape("u32[2,2]")).byte_strides([4, 8], 0).copy(&[1u32, 2, 3, 4])?;
        assert_eq!(values(&transposed), [1, 3, 2, 4]);

        let dynamic = rig.first.import(shape("u8[<=3,2]")).dims([2, 2]).copy(&[1u8, 2, 3, 4])?;
        let dynamic = dynamic.copy_to(&rig.second)?;
        assert_eq!(dynamic.logical_shape()?, shape("u8[2,2]"));
        assert_eq!(dynamic.to_vec::<u8>()?, [1, 2, 3, 4]);
        let sizes = [2u32.to_ne_bytes(); 2].concat();
        assert_eq!(dynamic.start_read_raw(0, vec![9; 14]).wait()?, [&[1, 2, 3, 4, 0, 0], &sizes[..]].concat());

        let nibbles = [1, 15, 7].map(U4::new);
        let packed = rig.first.copy_from(&nibbles)?;
        assert_eq!((packed.stored_bytes(), packed.to_vec::<U4>()?), (2, nibbles.to_vec()));
        assert!(packed.to_vec::<I4>().is_err());
        Ok(())
    }

    fn a_tuple_is_made_copied_and_read_by_leaf(rig) {
        let doubled = rig.scaled(&rig.first.copy_from(&[1u32, 2])?, 2)?;
        let tuple = rig.first.tuple([doubled, rig.first.copy_from(&[7u8])?])?;
        for place in rig.places() {
            let copy = tuple.copy_to(place)?;
            assert_eq!(copy.leaf(0)?.to_vec::<u32>()?, [2, 4]);
            assert_eq!(copy.leaf(1)?.to_vec::<u8>()?, [7]);
        }
        let (empty, writer) = rig.first.allocate(shape("()"))?;
        writer.finish();
        empty.copy_to(&rig.second)?.ready()?.wait()
    }

    fn the_host_writes_a_new_buffer_and_a_donated_one(rig) {
        let (x, mut writer) = rig.first.allocate(shape("u32[2]"))?;
        let doubled = rig.scaled(&x, 2)?;
        writer.output()?.elements_mut::<u32>()?[1] = 5;
        assert!(is_pending(&doubled));
        writer.finish();

        let earlier = rig.scaled(&doubled, 1)?;
        let (edited, mut writer) = doubled.donate()?.commit();
        writer.token().wait()?;
        writer.output()?.elements_mut::<u32>()?[1] += 1;
        writer.finish();
        assert_eq!([values(&earlier), values(&edited)], [[0, 10], [0, 11]]);
        Ok(())
    }

    fn each_leaf_has_its_own_writer(rig) {
        let (tuple, writer) = rig.first.allocate(shape("(u32[2], u32[<=3], u32[1])"))?;
        let [mut written, untouched, failed] = writer.split()?.try_into().unwrap();
        written.output()?.copy_from(&[4u32, 5])?;
        written.finish();
        assert_eq!(tuple.leaf(0)?.to_vec::<u32>()?, [4, 5]);
        assert!(is_pending(&tuple));
        untouched.finish();
        failed.fail(Error::other("boom"));
        assert_eq!(tuple.leaf(1)?.to_vec::<u32>()?, [0; 3]);
        assert_fails(tuple.ready()?.wait(), ErrorKind::Other, "boom");
        Ok(())
    }

    fn a_waiter_may_block_on_later_work(rig) {
        let x = rig.scaled(&rig.first.copy_from(&[1u32])?, 2)?;
        let later = rig.scaled(&x, 2)?;
        let (sender, seen) = std::sync::mpsc::channel();
        x.ready()?.on_ready(move |_| sender.send(values(&later)).unwrap());
        assert_eq!(seen.recv_timeout(PATIENCE), Ok(vec![4]));
        Ok(())
    }

    fn work_that_was_issued_outlives_the_runtime(rig) {
        let x = rig.first.copy_from(&[1u32, 2])?;
        let result = rig.scaled(&x, 2)?.copy_to(&rig.second)?;
        drop(rig);
        assert_eq!([values(&x), values(&result)], [[1, 2], [2, 4]]);
        Ok(())
    }
}

on_gpus! {
    fn what_needs_the_other_kind_of_memory_is_refused(rig) {
        let x = rig.first.copy_from(&[1u32])?;
        let refused = ErrorKind::Unsupported;
        assert_fails(x.view::<u32>(), refused, "");
        assert_fails(rig.first.execute("x").read(&x).run(|_: &[u32]| {}), refused, "");
        assert_fails(rig.host.execute("x").launch(|_: &cuda::Launch| {}), refused, "");
        assert_eq!(values(&x), [1]);
        Ok(())
    }

    fn a_launch_sets_dynamic_sizes(rig) {
        let execution = rig.first.execute("size").output(shape("u32[<=4]"));
        let result = execution.launch(|launch: &cuda::Launch| launch.set_dims(0, [3]))?;
        assert_eq!(values(&result), [0; 3]);
        Ok(())
    }
}
