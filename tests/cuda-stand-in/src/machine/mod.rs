//! The imaginary machine: its GPUs, and the rules that every call of the driver meets.

mod clock;
mod commands;
mod engine;
mod memory;
mod streams;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};

use cudarc::driver::sys::CUresult;

pub(crate) use clock::Clock;
pub(crate) use commands::VARIABLE;
pub(crate) use engine::Work;
pub(crate) use memory::{Access, Author, Memory, Space};
pub(crate) use streams::{Event, Role, Stream};

use crate::ptx::Kernel;
use commands::Settings;

/// Ends the process, because the caller broke a rule.
macro_rules! violation {
    ($($message:tt)*) => {
        $crate::machine::die(format_args!($($message)*))
    };
}
pub(crate) use violation;

pub(crate) fn die(message: std::fmt::Arguments<'_>) -> ! {
    eprintln!("CUDA stand-in: {message}");
    // SAFETY: `_exit` asks nothing of its caller. Exit handlers could call back in and deadlock.
    unsafe { libc::_exit(70) }
}

pub(crate) type Outcome<T = ()> = Result<T, CUresult>;

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| Mutex::new(Machine::new()));
/// Notified whenever work is queued or ends.
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The thread's stack of contexts. It is never dropped, so that other destructors can call the driver.
    pub(crate) static STACK: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// The primary context of a GPU. Both are known by the GPU's ordinal.
#[derive(Clone, Default)]
pub(crate) struct Context {
    pub(crate) retained: usize,
    /// The error that has made it useless for good.
    pub(crate) fault: Option<CUresult>,
}

pub(crate) struct Module {
    pub(crate) context: usize,
    pub(crate) kernels: Vec<Arc<Kernel>>,
}

/// Handles index these lists, whose entries are never reused.
#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) settings: Settings,
    pub(crate) random: fastrand::Rng,
    pub(crate) contexts: Vec<Context>,
    pub(crate) streams: Vec<Stream>,
    pub(crate) events: Vec<Option<Event>>,
    pub(crate) modules: Vec<Option<Module>>,
    /// Each is a module and a kernel of it.
    pub(crate) functions: Vec<(usize, usize)>,
    pub(crate) memory: Memory,
    /// The work that has run.
    done: Clock,
    /// The work that the driver has told the host has run.
    pub(crate) seen: Clock,
    /// How often each function was called, and other tallies.
    counts: HashMap<&'static str, u64>,
    /// The process that called `cuInit`.
    initialised_in: Option<u32>,
}

impl Machine {
    fn new() -> Self {
        let mut machine = Self::default();
        machine.command("seed 0; devices 2; device-memory 268435456; pinned-memory 268435456");
        machine.command(&std::env::var(VARIABLE).unwrap_or_default());
        machine
    }

    pub(crate) fn initialise(&mut self) -> Outcome {
        if self.settings.devices == 0 {
            return Err(CUresult::CUDA_ERROR_NO_DEVICE);
        }
        if self.initialised_in.replace(std::process::id()).is_none() {
            self.contexts = vec![Context::default(); self.settings.devices];
            std::thread::spawn(engine::run);
        }
        Ok(())
    }

    pub(crate) fn tally(&mut self, name: &'static str) -> u64 {
        let count = self.counts.entry(name).or_default();
        *count += 1;
        *count
    }

    pub(crate) fn count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    /// Gives a context's sticky error, which tells the host that none of its work will run any more.
    pub(crate) fn health(&mut self, context: usize) -> Outcome {
        let Some(error) = self.contexts[context].fault else {
            return Ok(());
        };
        self.seen.join(&self.issued_in(context));
        Err(error)
    }

    /// Ruins a context and discards its work. Other contexts that were waiting for that work go on.
    fn fault(&mut self, context: usize, error: CUresult) {
        self.contexts[context].fault.get_or_insert(error);
        self.done.join(&self.issued_in(context));
        for stream in self
            .streams
            .iter_mut()
            .filter(|stream| stream.context == context)
        {
            stream.queue.clear();
        }
        CHANGED.notify_all();
    }
}

/// The machine, locked for one call.
pub(crate) struct Call {
    guard: Option<MutexGuard<'static, Machine>>,
    pub(crate) name: &'static str,
}

impl Call {
    pub(crate) fn lock(name: &'static str) -> Self {
        let guard = Some(MACHINE.lock().unwrap());
        Self { guard, name }
    }

    /// Runs one function of the driver, unless a failure is due.
    pub(crate) fn make(name: &'static str, body: impl FnOnce(&mut Self) -> Outcome) -> CUresult {
        forbid_callback(name);
        let mut call = Self::lock(name);
        // A child that was forked after `cuInit` cannot use the driver, nor start it again.
        let is_usable =
            (call.initialised_in).map_or(name == "cuInit", |it| it == std::process::id());
        if !is_usable {
            return CUresult::CUDA_ERROR_NOT_INITIALIZED;
        }
        let outcome = call.inject(name).and_then(|()| body(&mut call));
        outcome.err().unwrap_or(CUresult::CUDA_SUCCESS)
    }

    /// Unlocks the machine until `ready`.
    pub(crate) fn wait(&mut self, ready: impl Fn(&Machine) -> bool) {
        let guard = self.guard.take().unwrap();
        self.guard = Some(
            CHANGED
                .wait_while(guard, |machine| !ready(machine))
                .unwrap(),
        );
    }

    /// The thread's context, which must exist and may be ruined.
    pub(crate) fn bound(&self) -> usize {
        match STACK.with(|stack| stack.borrow().last().copied()) {
            Some(context) if self.contexts[context].retained > 0 => context,
            Some(_) => violation!("no context: {} in one that was released", self.name),
            None => violation!("no context: {} on a thread that has none", self.name),
        }
    }

    /// The thread's context, or its sticky error.
    pub(crate) fn current(&mut self) -> Outcome<usize> {
        let context = self.bound();
        self.health(context).map(|()| context)
    }

    /// Requires the thread's context to be the `owner` of an argument.
    pub(crate) fn within(&mut self, owner: usize, argument: &str) -> Outcome {
        let (name, context) = (self.name, self.bound());
        if context != owner {
            violation!(
                "wrong context: {name} in that of GPU {context}, with {argument} of GPU {owner}"
            );
        }
        self.health(context)
    }
}

pub(crate) fn forbid_callback(name: &str) {
    if IN_CALLBACK.get() {
        violation!("call from a callback: {name}");
    }
}

impl Deref for Call {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        self.guard.as_ref().unwrap()
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Machine {
        self.guard.as_mut().unwrap()
    }
}
