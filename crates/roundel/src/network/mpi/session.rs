//! The life of MPI in this process: its start, the ranks' first exchanges, and its end.
//!
//! The calls that block with no time limit are made by a thread of their own, `roundel-mpi`. If it
//! initialises MPI it also finalises it, as the process exits. Whoever finalises, every group is left first.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::abi::{Calls, Handle};
use super::library::{self, Found};
use super::meetings::{self, EXITING, Word};
use super::requests::Comm;
use super::wire::Wire;
use super::{detach, guard};
use crate::error::{contain, name_ranks};
use crate::network::{Activity, Endpoint, Network};
use crate::wait::fork::Home;
use crate::wait::record::{Entry, Kind, Record};
use crate::wait::{interrupt, parked};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// How long the end waits for the other processes, once some may be out of reach.
const PATIENCE: Duration = Duration::from_secs(3);

/// MPI, once it is running, in either ABI.
pub(crate) trait Session: Send + Sync {
    fn all_gather(&self, own: &[u8], all: &mut [u8], policy: &WaitPolicy) -> Result<()>;

    /// The endpoint of all the groups that use MPI.
    fn endpoint(&self) -> Result<Arc<Endpoint>>;

    fn home(&self) -> Home;

    /// Leaves every group, and waits until all processes have. Returns whether MPI can be finalised.
    fn end(&self) -> bool;
}

struct Running<H: Handle> {
    wire: &'static Wire<H>,
    endpoint: Arc<Endpoint>,
    /// Its rank, and the number of processes.
    place: (usize, usize),
    /// That of the first join, for the end.
    policy: WaitPolicy,
    home: Home,
    ended: OnceLock<bool>,
}

static SESSION: OnceLock<&'static dyn Session> = OnceLock::new();
static FINALIZE: OnceLock<unsafe extern "C" fn() -> c_int> = OnceLock::new();
/// Asks the thread that initialised MPI to finalise it. That drops what it is sent when it has.
static FINALISER: OnceLock<Sender<Sender<()>>> = OnceLock::new();

/// A forked child shares its parent's connections, and has none of MPI's threads.
pub(crate) fn check_home() -> Result<()> {
    SESSION.get().map_or(Ok(()), |it| it.home().check())
}

/// Starts MPI at the first call. It cannot be started twice, so a failure is final.
pub(crate) fn start(place: (usize, usize), policy: &WaitPolicy) -> Result<&'static dyn Session> {
    static STARTED: OnceLock<Result<&'static dyn Session>> = OnceLock::new();
    let start = || match library::find()? {
        Found::Standard(calls) => start_thread(calls, place, policy),
        Found::Mpich(calls) => start_thread(calls, place, policy),
    };
    STARTED.get_or_init(start).clone()
}

fn start_thread<H: Handle>(
    calls: Calls<H>,
    place: (usize, usize),
    policy: &WaitPolicy,
) -> Result<&'static dyn Session> {
    let (calls, own_policy) = (&*Box::leak(Box::new(calls)), policy.clone());
    let ((report, started), (ask, asked)) = (channel(), channel());
    FINALIZE.get_or_init(|| calls.finalize);
    detach("roundel-mpi", move || {
        let ours = !calls.is_initialized();
        guard::install(calls, finalise_for_the_program);
        let session = guard::as_ours(usize::MAX, || {
            let _inside = guard::enter();
            initialise(calls, ours, place, own_policy)
        });
        guard::install(calls, finalise_for_the_program);
        if !ours || session.is_err() {
            return drop(report.send(session));
        }
        FINALISER.get_or_init(|| ask);
        // SAFETY: the handler does not unwind.
        unsafe { libc::atexit(finalise_at_exit) };
        let _ = report.send(session);
        let _done = asked.recv();
        // SAFETY: this thread initialised MPI, and is asked only once no other is in it.
        guard::as_ours(usize::MAX, || unsafe { (calls.finalize)() });
    })?;
    poll_until("the start of MPI", policy, || match started.try_recv() {
        Err(TryRecvError::Empty) => None,
        outcome => Some(outcome.unwrap_or_else(|cause| Err(Error::other(cause)))),
    })
}

fn initialise<H: Handle>(
    calls: &'static Calls<H>,
    ours: bool,
    (rank, size): (usize, usize),
    policy: WaitPolicy,
) -> Result<&'static dyn Session> {
    let refuse = |kind, message: String| Err(Error::new(kind, message));
    let (mut finalised, mut level, mut place, mut key, mut comm) = (0, 0, (0, 0), 0, H::default());
    // SAFETY: each call is made only in a state of MPI that allows it, from any thread.
    let comm = unsafe {
        (calls.finalized)(&mut finalised);
        if finalised != 0 {
            return refuse(
                ErrorKind::InvalidState,
                "the program has finalised MPI".to_owned(),
            );
        }
        let code = match ours {
            true => (calls.init_thread)(null_mut(), null_mut(), H::THREAD_MULTIPLE, &mut level),
            false => (calls.query_thread)(&mut level),
        };
        calls.check("MPI_Init_thread", code)?;
        if level < H::THREAD_MULTIPLE {
            let message =
                "MPI is running without MPI_THREAD_MULTIPLE: ask MPI_Init_thread for that level";
            return refuse(ErrorKind::Unsupported, message.to_owned());
        }
        (calls.rank)(H::WORLD, &mut place.0);
        (calls.size)(H::WORLD, &mut place.1);
        if place != (rank as c_int, size as c_int) {
            let message = format!(
                "the launcher started rank {rank} of {size}, but MPI has rank {} of {}: start the \
                 job with the mpiexec that came with the MPI library",
                place.0, place.1
            );
            return refuse(ErrorKind::Mismatch, message);
        }
        calls.check("MPI_Comm_dup", (calls.duplicate)(H::WORLD, &mut comm))?;
        let mut handler = H::default();
        let code = (calls.create_error_handler)(return_error, &mut handler);
        calls.check("MPI_Comm_create_errhandler", code)?;
        (calls.set_error_handler)(comm, handler);
        let code = (calls.create_key)(null(), before_finalising, &mut key, null_mut());
        calls.check("MPI_Comm_create_keyval", code)?;
        calls.check(
            "MPI_Comm_set_attr",
            (calls.set_attribute)(H::SELF, key, null_mut()),
        )?;
        Comm::new(calls, comm)
    };
    let wire = &*Box::leak(Box::new(Wire::new(comm, (rank + size - 1) % size)));
    let endpoint = Endpoint::open(|port| {
        wire.port.get_or_init(|| port);
        Ok(Box::new(wire))
    })?;
    let running = Running {
        wire,
        endpoint,
        place: (rank, size),
        policy,
        home: Home::here(),
        ended: OnceLock::new(),
    };
    Ok(*SESSION.get_or_init(|| Box::leak(Box::new(running))))
}

/// In place of `MPI_ERRORS_RETURN`, whose value in the standard ABI makes Intel MPI 2021.18 abort.
extern "C" fn return_error<H>(_: *mut H, _: *mut c_int) {}

/// Ends this process's own session, if it has one. Returns whether MPI can be finalised.
fn end() -> bool {
    let mut met = false;
    // With no session, a thread may still be waiting in MPI for the others to join.
    contain(|| {
        met = check_home().is_err() || SESSION.get().map_or_else(guard::close, |it| it.end())
    });
    met
}

/// It fails where `MPI_Finalize` would wait for ever.
extern "C" fn finalise_for_the_program() -> c_int {
    const MPI_ERR_OTHER: c_int = 16;
    // SAFETY: the program has called it.
    (FINALIZE.get().filter(|_| end())).map_or(MPI_ERR_OTHER, |finalize| unsafe { finalize() })
}

/// The callback of an attribute of `MPI_COMM_SELF`, for a call through a pointer that `dlsym` gave before the join.
extern "C" fn before_finalising<H>(_: H, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    guard::take_turns();
    end();
    0
}

extern "C" fn finalise_at_exit() {
    contain(|| {
        let (tell, done) = channel();
        if check_home().is_ok() && guard::check_open().is_ok() && end() {
            let _ = FINALISER.get().map(|ask| ask.send(tell));
            let _ = done.recv_timeout(10 * PATIENCE);
        }
    });
}

/// Sleeps a little, and longer the longer that the wait has been.
fn nap(since: Instant) {
    std::thread::sleep((since.elapsed() / 8).min(Duration::from_millis(10)));
}

fn poll_until<T>(
    what: &str,
    policy: &WaitPolicy,
    mut poll: impl FnMut() -> Option<Result<T>>,
) -> Result<T> {
    let began = Instant::now();
    let (deadline, mut warn_at) = policy.alarms(began, None);
    let waiting = || {
        let waited = began.elapsed();
        format!(
            "{what} has waited {waited:.1?}: some rank has not come, or its host cannot be reached"
        )
    };
    let give_up = |kind, how| Err(Error::new(kind, format!("{how}: {}", waiting())));
    let _entry = Entry::new(Record::new(Kind::Other, what).here(), Duration::ZERO);
    parked(|| {
        loop {
            if let Some(outcome) = poll() {
                return outcome;
            }
            let now = Instant::now();
            if warn_at.take_if(|at| *at <= now).is_some() {
                policy.warn(waiting(), Vec::new());
            }
            if deadline.is_some_and(|deadline| deadline <= now) {
                return give_up(ErrorKind::Timeout, "timed out");
            }
            if interrupt::is_interrupted() {
                return give_up(ErrorKind::Cancelled, "interrupted");
            }
            nap(began);
        }
    })
}

impl<H: Handle> Session for Running<H> {
    fn all_gather(&self, own: &[u8], all: &mut [u8], policy: &WaitPolicy) -> Result<()> {
        let mut word = Word::default();
        word[..31][..own.len()].copy_from_slice(own);
        guard::check_open()?;
        let words = meetings::hold(&self.endpoint, self.place, word, |has_met| {
            poll_until("the meeting of the hosts", policy, || {
                self.wire.poll();
                has_met().map(|met| met.then_some(())).transpose()
            })
        })?;
        let gone: Vec<_> = (0..words.len())
            .filter(|&it| words[it] == EXITING)
            .collect();
        if !gone.is_empty() {
            let verb = if gone.len() == 1 { "has" } else { "have" };
            let message = format!("{} {verb} exited, or finalised MPI", name_ranks(&gone));
            return Err(Error::new(ErrorKind::Abandoned, message).with_ranks(gone));
        }
        for (part, word) in all.chunks_exact_mut(own.len()).zip(&words) {
            part.copy_from_slice(&word[..own.len()]);
        }
        Ok(())
    }

    fn endpoint(&self) -> Result<Arc<Endpoint>> {
        Ok(self.endpoint.clone())
    }

    fn home(&self) -> Home {
        self.home
    }

    fn end(&self) -> bool {
        *self.ended.get_or_init(|| {
            let met = self.wait_for_the_others();
            let began = Instant::now();
            while began.elapsed() < PATIENCE && met && !self.wire.close() {
                nap(began);
            }
            // A dial that is stuck may never come out.
            while !guard::close() {
                if began.elapsed() > if met { PATIENCE } else { PATIENCE / 10 } {
                    return false;
                }
                nap(began);
            }
            met
        })
    }
}

impl<H: Handle> Running<H> {
    /// Another process may have hours of work left, and its launcher would end it if this one went first.
    /// So each waits as long as the one before it answers, unless there has been a timeout or a loss.
    fn wait_for_the_others(&self) -> bool {
        let (wire, endpoint, began) = (self.wire, &self.endpoint, Instant::now());
        // The program's own handler may be gone by now.
        let warn = |text: &str| {
            WaitPolicy::default().warn(format!("rank {} {text}", self.place.0), Vec::new())
        };
        endpoint.exit();
        (endpoint.troubled).fetch_or(meetings::UNDER_WAY.load(Relaxed), Relaxed);
        let (mut warn_at, leave_at) = (self.policy.alarms(began, None).1, OnceLock::new());
        // With no test, it waits until every packet has left.
        let mut wait = |mut done: Option<&mut dyn FnMut() -> Result<bool>>| loop {
            endpoint.warn_of_exit(self.place);
            let (activity, now) = (wire.poll(), Instant::now());
            if (done.as_mut()).map_or(Ok(activity == Activity::Idle), |done| done())? {
                return Ok(());
            }
            let silent_since = wire
                .silent_since
                .lock()
                .filter(|&at| at + PATIENCE / 2 < now);
            let limit = silent_since.and_then(|at| self.policy.alarms(at.max(began), None).0);
            let is_late = limit.is_some_and(|limit| limit < now);
            let why = || match silent_since {
                Some(_) => format!("rank {} does not answer", wire.watched),
                None => "some rank is still at work, or is lost".to_owned(),
            };
            if endpoint.troubled.fetch_or(is_late, Relaxed) {
                leave_at.get_or_init(|| now + PATIENCE);
            }
            if leave_at.get().is_some_and(|&at| at < now) {
                return Err(Error::other(why()));
            }
            if warn_at.take_if(|at| *at <= now).is_some() {
                warn(&format!(
                    "has waited {:.1?} to finalise MPI: {}",
                    now - began,
                    why()
                ));
            }
            if activity != Activity::Moved {
                nap(began);
            }
        };
        let mut meet = || {
            wait(None)?;
            let words = meetings::hold(endpoint, self.place, EXITING, |it| wait(Some(it)))?;
            wait(None).map(|()| words.iter().all(|word| *word == EXITING))
        };
        // One that is joining instead fails, and comes again later.
        if let Some(Err(cause)) =
            std::iter::repeat_with(&mut meet).find(|it| !matches!(it, Ok(false)))
        {
            warn(&format!("ends without finalising MPI: {cause}"));
            return false;
        }
        // `MPI_Finalize` can lose packets that are on their way. After a second meeting none that matters is.
        leave_at.get_or_init(|| Instant::now() + PATIENCE);
        let _ = meet();
        true
    }
}
