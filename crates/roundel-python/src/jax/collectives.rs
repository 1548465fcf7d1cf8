//! The handler for collectives. Its arrays are the last operand and the last result, after JAX's token.

use std::str;

use roundel::collective::Op;
use roundel::{Error, ErrorKind, Result};

use super::arrays::malformed;
use super::call::Call;
use super::port::{self, Party};

pub(super) fn collective(call: &mut Call<'_>) -> Result<()> {
    let number = u32::try_from(call.integer("group")?).map_err(|_| malformed())?;
    run(call, number).inspect_err(|error: &Error| {
        // Every rank has seen a disagreement, which leaves the group usable.
        let spared = (error.kind() == ErrorKind::Mismatch).then_some(number);
        port::fail_run(call.caller.run, error, spared);
    })
}

fn run(call: &mut Call<'_>, number: u32) -> Result<()> {
    let port = port::find(number)?;
    let Party::Group(group) = &port.party else {
        return Err(malformed());
    };
    let op = describe(call)?;
    let (dtype, input, output) = call.arrays.last_pair()?;
    port.used_by(call.caller, || group.run(&op.dtype(dtype), input, output))
}

fn describe(call: &Call<'_>) -> Result<Op> {
    let text = |name| str::from_utf8(call.text(name)?).map_err(|_| malformed());
    let reduce = || text("op")?.parse();
    let mut op = match call.text("kind")? {
        b"all_reduce" => Op::all_reduce(reduce()?),
        b"reduce_scatter" => Op::reduce_scatter(reduce()?),
        b"all_gather" => Op::all_gather(),
        _ => return Err(malformed()),
    };
    if call.integer("flat")? == 0 {
        op = op.dims(&call.arrays.last_dims()?);
    }
    let label = text("label")?;
    if !label.is_empty() {
        op = op.label(label);
    }
    Ok(match call.deadline()? {
        Some(deadline) => op.deadline(deadline),
        None => op,
    })
}
