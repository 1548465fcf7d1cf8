//! Waking a thread that is parked on one node when any of several others resolves.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};

use crate::task::node::Node;
use crate::task::waiters::WakerKey;

/// Where a thread's alarms ring.
#[derive(Default)]
pub(super) struct Bell {
    /// Alarms that have rung and are not yet dropped. It is one too low while an alarm is dropped in
    /// the middle of ringing, and that ringing then wakes the thread to look again.
    ringing: AtomicIsize,
    parked_on: Mutex<Option<Node>>,
}

impl Bell {
    #[inline]
    pub(super) fn is_ringing(&self) -> bool {
        self.ringing.load(Acquire) > 0
    }

    /// Blocks until `node` resolves or the bell rings.
    pub(super) fn wait(&self, node: &Node) {
        self.with_parked(|parked| *parked = Some(node.clone()));
        // Only a deadline can make it fail.
        let _ = node.spin_then_park(None, || self.is_ringing());
        self.with_parked(|parked| *parked = None);
    }

    fn with_parked(&self, look: impl FnOnce(&mut Option<Node>)) {
        look(&mut (self.parked_on.lock()).unwrap_or_else(PoisonError::into_inner));
    }
}

struct Trigger {
    bell: Arc<Bell>,
    /// Set by whichever comes first, the ringing or the alarm's drop.
    spent: AtomicBool,
}

impl Wake for Trigger {
    fn wake(self: Arc<Self>) {
        if !self.spent.swap(true, AcqRel) {
            self.bell.ringing.fetch_add(1, AcqRel);
            (self.bell).with_parked(|parked| parked.iter().for_each(|node| node.signal.notify()));
        }
    }
}

/// Rings a bell from when a node resolves until this is dropped.
pub(super) struct Alarm {
    trigger: Arc<Trigger>,
    node: Node,
    key: Option<WakerKey>,
}

impl Alarm {
    pub(super) fn set(node: &Node, bell: Arc<Bell>) -> Self {
        let spent = AtomicBool::new(false);
        let trigger = Arc::new(Trigger { bell, spent });
        let (waker, mut key) = (Waker::from(trigger.clone()), None);
        if !node.set_waker(&mut key, &waker) {
            waker.wake();
        }
        let node = node.clone();
        Self { trigger, node, key }
    }

    #[inline]
    pub(super) fn bell(&self) -> &Arc<Bell> {
        &self.trigger.bell
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.node.remove_waker(key);
        }
        if self.trigger.spent.swap(true, AcqRel) {
            self.trigger.bell.ringing.fetch_sub(1, AcqRel);
        }
    }
}
