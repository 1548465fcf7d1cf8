//! A list of the process's live objects of some sort, which keeps none of them alive.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::fork::PerProcess;

pub(crate) struct Registry<T: ?Sized + 'static>(PerProcess<Mutex<Vec<Weak<T>>>>);

impl<T: ?Sized + Send + Sync> Registry<T> {
    pub(crate) const fn new() -> Self {
        Self(PerProcess::new())
    }

    pub(crate) fn enrol(&self, member: Weak<T>) {
        add_member(&mut self.members(), member);
    }

    /// In the order in which they were enrolled.
    pub(crate) fn live(&self) -> Vec<Arc<T>> {
        self.members().iter().filter_map(Weak::upgrade).collect()
    }

    fn members(&self) -> MutexGuard<'_, Vec<Weak<T>>> {
        self.0.get().lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Adds to a list, and now and then drops the members that have gone.
pub(crate) fn add_member<T: ?Sized>(members: &mut Vec<Weak<T>>, member: Weak<T>) {
    if members.len() == members.capacity() {
        members.retain(|member| member.strong_count() != 0);
        // The next sweep is then as many members away as it has to look at.
        members.reserve(members.len());
    }
    members.push(member);
}
