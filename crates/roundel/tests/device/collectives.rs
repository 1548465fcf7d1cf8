//! Collectives over the buffers of two devices.

use roundel::Reduce;
use roundel::collective::Op;

use crate::*;

/// All-reduces a result of each device, and computes on the sum.
pub(crate) fn all_reduce(rig: &Rig) -> Result<()> {
    let totals = rig.runtime.spmd(|replica| {
        let x = replica.device().copy_from(&[1, replica.rank() as u32])?;
        let sum = replica.all_reduce(rig.scaled(&x, 2)?, Reduce::Sum)?;
        rig.add(sum, &x)?.to_vec::<u32>()
    })?;
    assert_eq!(totals, [[5, 2], [5, 3]]);
    Ok(())
}

on_every_device! {
    fn an_all_reduce_sits_between_executions(rig) {
        all_reduce(&rig)
    }

    fn results_of_other_collectives_are_on_the_device(rig) {
        rig.runtime.spmd(|replica| {
            let (communicator, device, rank) = (replica.communicator(), replica.device(), replica.rank());
            let x = rig.scaled(&device.copy_from(&[1u32, 2])?, rank as u32 + 1)?;
            let cases = [
                (Op::all_gather(), [vec![1, 2, 2, 4], vec![1, 2, 2, 4]]),
                (Op::reduce_scatter(Reduce::Sum), [vec![3], vec![6]]),
                (Op::all_to_all(), [vec![1, 2], vec![2, 4]]),
                (Op::broadcast(1), [vec![2, 4], vec![2, 4]]),
                (Op::reduce(Reduce::Sum, 0), [vec![3, 6], vec![]]),
            ];
            for (op, expected) in cases {
                let result = communicator.run_buffer(&op, &x)?;
                assert_eq!(result.memory_space(), x.memory_space());
                assert_eq!(values(&rig.scaled(&result, 1)?), expected[rank]);
            }
            let sent = communicator.send_buffer(1 - rank, &x)?;
            let received = communicator.receive_buffer(1 - rank, device, x.shape())?;
            assert_eq!(values(&rig.add(received, &x)?), [3, 6]);
            sent.wait()
        })?;
        Ok(())
    }

    fn a_large_all_reduce_is_right(rig) {
        rig.runtime.spmd(|replica| {
            let x = replica.device().copy_from(&vec![replica.rank() as u32 + 1; 100_000])?;
            assert!(values(&replica.all_reduce(x, Reduce::Sum)?) == [3; 100_000]);
            Ok(())
        })?;
        Ok(())
    }

    fn a_failed_input_fails_every_rank(rig) {
        rig.runtime.spmd(|replica| {
            let (x, writer) = replica.device().allocate(shape("u32[2]"))?;
            let sum = replica.all_reduce(x, Reduce::Sum)?;
            writer.complete(if replica.rank() == 0 { Ok(()) } else { Err(Error::other("boom")) });
            assert!(sum.to_vec::<u32>().unwrap_err().to_string().contains("boom"));
            Ok(())
        })?;
        Ok(())
    }
}
