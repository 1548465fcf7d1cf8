//! Finds who is waiting in any hand-off table of the process.

use std::fmt::Debug;

use super::Listing;
use super::table::Table;
use crate::wait::registry::Registry;

/// A table of any types.
pub(super) trait Listed: Send + Sync {
    fn list(&self) -> Listing<String>;
}

impl<K: Debug + Send + Sync, M: Send, D: Send> Listed for Table<K, M, D> {
    fn list(&self) -> Listing<String> {
        let waiting = self.waiting().into_iter();
        Listing {
            step: self.step,
            waiting: (waiting.map(|(key, side)| (format!("{key:?}"), side))).collect(),
        }
    }
}

/// A table is enrolled when it is first used.
pub(super) static TABLES: Registry<dyn Listed> = Registry::new();

/// The tables in which anyone is waiting, in the order of their first use.
pub(crate) fn waiting_hand_offs() -> Vec<Listing<String>> {
    let tables = TABLES.live();
    let listings = tables.iter().map(|table| table.list());
    listings.filter(|it| !it.waiting.is_empty()).collect()
}
