//! An execution between being issued and publishing its results.

use std::borrow::Cow;

use super::PerArgument;
use super::gpu::{self, Kernels};
use super::step::Argument;
use crate::buffer::{Usage, Writer};
use crate::device::cuda::Fence;
use crate::device::{Device, Job};
use crate::error::{Error, Result, catch, contain};
use crate::task::{Resolver, Token};
use crate::trace::{self, Event};

type OnHost = Box<dyn for<'a> FnOnce(PerArgument<Argument<'a>>) -> Result<()> + Send>;

/// The user's closure.
pub(super) enum Body {
    Host(OnHost),
    Gpu(Device, Kernels),
}

/// What an execution holds of one operand.
pub(super) enum Hold {
    Read(Usage),
    Write(Writer),
}

impl Hold {
    fn token(&self) -> &Token {
        match self {
            Self::Read(usage) => usage.defined(),
            Self::Write(writer) => writer.token(),
        }
    }

    fn argument(&mut self) -> Result<Argument<'_>> {
        match self {
            Self::Read(usage) => usage.input().map(Argument::Read),
            Self::Write(writer) => writer.output().map(Argument::Write),
        }
    }
}

pub(super) struct Launch {
    name: Cow<'static, str>,
    holds: Vec<Hold>,
    /// Taken when it runs.
    body: Option<Body>,
    done: Option<Resolver<()>>,
    /// The end of what a GPU has been given.
    fence: Option<Fence>,
}

impl Launch {
    pub(super) fn new(
        name: Cow<'static, str>,
        holds: Vec<Hold>,
        body: Body,
        done: Option<Resolver<()>>,
    ) -> Box<Self> {
        Box::new(Self {
            name,
            holds,
            body: Some(body),
            done,
            fence: None,
        })
    }

    /// Joins the device's queue once every operand is ready, so that a pending one holds nobody up.
    pub(super) fn start(self: Box<Self>, device: &Device) {
        let device = device.clone();
        Token::all(self.holds.iter().map(Hold::token)).on_ready(move |operands| match operands {
            Ok(()) => device.submit(self),
            Err(error) => {
                let error = self.skipped(error);
                self.publish(Err(error));
            }
        });
    }

    fn skipped(&self, cause: Error) -> Error {
        cause.consequence(format_args!("execution \"{}\" was skipped", self.name))
    }
}

impl Job for Launch {
    fn run(&mut self) -> Result<()> {
        let _span = trace::span(|| Event::new("execution", &self.name));
        let body = self.body.take().expect("a job runs once");
        let failed =
            |error: Error| error.context(format_args!("execution \"{}\" failed", self.name));
        let outcome = catch("the closure", || match body {
            Body::Host(body) => {
                let arguments = self.holds.iter_mut().map(Hold::argument);
                body(arguments.collect::<Result<_>>()?).map(Ok)
            }
            Body::Gpu(device, kernels) => {
                let enqueued = gpu::enqueue(&device, &self.name, &mut self.holds, kernels)?;
                Ok(enqueued.map(|fence| self.fence = Some(fence)))
            }
        });
        for hold in &self.holds {
            if let Hold::Write(writer) = hold {
                writer.had_turn();
            }
        }
        outcome
            .map_err(failed)?
            .map_err(|error| self.skipped(error))
    }

    fn publish(mut self: Box<Self>, outcome: Result<()>) {
        let outcome = outcome.map_err(|error| error.of_work("an execution"));
        // Usages end first, so that whoever sees a result finds the inputs free. This drops values of
        // the user's, whose panic must not keep the results from being published.
        contain(|| {
            self.body = None;
            self.holds.retain(|hold| matches!(hold, Hold::Write(_)));
        });
        for hold in self.holds {
            match (hold, &self.fence) {
                // With no leaf there is no memory to carry the fence.
                (Hold::Write(writer), Some(fence)) if writer.shape().leaves().is_empty() => {
                    fence.token().on_ready(|outcome| writer.complete(outcome));
                }
                (Hold::Write(writer), _) => writer.complete(outcome.clone()),
                (Hold::Read(_), _) => {}
            }
        }
        match (self.done, self.fence) {
            (Some(done), Some(fence)) => fence.token().on_ready(|outcome| done.complete(outcome)),
            (Some(done), None) => done.complete(outcome),
            (None, _) => {}
        }
    }
}
