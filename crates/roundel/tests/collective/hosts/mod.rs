//! The suite across hosts, and what holds only there.

mod counts;
mod ends;
mod losses;
mod memory;
mod mpi;
mod results;
mod status;

use memory::{Hosts, Mode};

mod alternating {
    use roundel::__private::prelude::*;
    conformance_suite!({
        let mut hosts = super::Hosts::new(|rank| rank % 2, super::Mode::Polled);
        hosts.options = hosts.options.fan_in(2);
        hosts
    });
}

mod each_alone {
    conformance_suite!(super::Hosts::new(|rank| rank, super::Mode::Immediate));
}

mod unequal {
    conformance_suite!(super::Hosts::new(super::unequal, super::Mode::Immediate));
}

/// Three hosts, whose ranks are neither equally many nor in order.
fn unequal(rank: usize) -> usize {
    [7, 2, 2, 5, 2, 7, 2][rank % 7]
}
