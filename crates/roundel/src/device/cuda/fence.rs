//! The end of some work on a stream, as other streams and the host wait for it.

use std::sync::{Arc, OnceLock};

use super::Stream;
use super::context::Event;
use crate::error::Result;
use crate::task::{Resolver, Token};
use crate::wait::record::{Kind, Record};
use crate::wait::sync::Mutex;
use crate::wait::{Signal, Wait, Waited};

/// A fence has two stages. Once it is *recorded*, another stream can wait for it without the host.
/// Once it has *passed*, the work is over and has an outcome.
#[derive(Clone, Default)]
pub(crate) struct Fence(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// Set before anyone else can look. Without it, only the host can wait.
    recorded: OnceLock<(Event, Stream)>,
    outcome: OnceLock<Result<()>>,
    passed: Signal,
    /// Made on demand, so that a fence that only streams wait for costs the pool nothing.
    cell: Mutex<Option<(Token, Option<Resolver<()>>)>>,
}

impl Fence {
    pub(super) fn set_event(&self, event: Event, stream: Stream) {
        self.0.recorded.get_or_init(|| (event, stream));
    }

    /// The event, and the stream that it was recorded on.
    pub(super) fn event(&self) -> Option<&(Event, Stream)> {
        self.0.recorded.get()
    }

    /// The outcome, if the fence has passed.
    pub(super) fn outcome(&self) -> Option<&Result<()>> {
        self.0.outcome.get()
    }

    /// Blocks until the fence has passed. This needs no worker.
    pub(super) fn wait(&self) -> Result<()> {
        let describe = || Record::new(Kind::Other, "a GPU's stream");
        loop {
            let waited = Wait::new(None)
                .about(&describe)
                .until(&self.0.passed, || self.outcome());
            if let Waited::Ready(outcome) = waited {
                return outcome.clone().map_err(|error| error.hand_out());
            }
        }
    }

    /// Resolves once the fence has passed.
    pub(crate) fn token(&self) -> Token {
        let mut cell = self.0.cell.lock();
        match (&*cell, self.outcome()) {
            (Some((token, _)), _) => token.clone(),
            (None, Some(outcome)) => outcome
                .clone()
                .map_or_else(Token::failed, |()| Token::ready()),
            (None, None) => {
                let (resolver, token) = Token::pending();
                *cell = Some((token.clone(), Some(resolver)));
                token
            }
        }
    }

    /// Sets the outcome. The caller must give it to the resolver too, if there is one.
    pub(super) fn pass(self, outcome: Result<()>) -> Option<Resolver<()>> {
        self.0.outcome.get_or_init(|| outcome);
        self.0.passed.notify();
        self.0.cell.lock().as_mut()?.1.take()
    }
}
