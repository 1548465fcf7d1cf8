//! The life of MPI in this process: its start, the ranks' first exchanges, and its end.
//!
//! The calls that block with no time limit are made by a thread of their own, `roundel-mpi`. If it
//! initialises MPI it also finalises it, as the process exits. Whoever finalises, an attribute of
//! `MPI_COMM_SELF` has every group left first.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::abi::{Calls, Handle};
use super::library::{self, Found};
use super::meetings::{Meetings, Word};
use super::wire::Wire;
use crate::error::name_ranks;
use crate::network::Endpoint;
use crate::network::{Activity, Network};
use crate::wait::fork::Home;
use crate::wait::record::{Entry, Kind, Record};
use crate::wait::sync::Mutex;
use crate::wait::{interrupt, parked};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// How long the end waits for the other processes, once some may be out of reach.
const PATIENCE_AT_THE_END: Duration = Duration::from_secs(3);

/// How long it then waits for its own threads to come out of MPI.
const GRACE: Duration = Duration::from_millis(200);

/// MPI, once it is running, in either ABI.
pub(crate) trait Session: Send + Sync {
    fn all_gather(&self, own: &[u8], all: &mut [u8], policy: &WaitPolicy) -> Result<()>;

    /// The endpoint of all the groups that use MPI.
    fn endpoint(&'static self) -> Result<Arc<Endpoint>>;

    fn home(&self) -> Home;

    fn has_ended(&self) -> bool;

    /// Leaves every group, and waits until all processes have. Returns whether MPI can be finalised.
    fn end(&'static self) -> bool;
}

struct Running<H: Handle> {
    wire: Wire<H>,
    endpoint: OnceLock<Result<Arc<Endpoint>>>,
    rank: usize,
    size: usize,
    /// How long the end waits before it says so.
    warn_after: Option<Duration>,
    meetings: Meetings,
    home: Home,
    ended: OnceLock<bool>,
}

static SESSION: OnceLock<&'static dyn Session> = OnceLock::new();

/// Asks the thread that initialised MPI to finalise it, and hears that it has.
struct Finaliser {
    channels: Mutex<(Sender<()>, Receiver<()>)>,
}

static FINALISER: OnceLock<Finaliser> = OnceLock::new();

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
    let calls = &*Box::leak(Box::new(calls));
    let (report, started) = channel();
    let now = Instant::now();
    let warn_after = policy.alarms(now, None).1.map(|at| at - now);
    let run = move || {
        let ours = !calls.is_initialized();
        let session = initialise(calls, ours, place, warn_after);
        let finaliser = (ours && session.is_ok()).then(finalise_at_exit);
        let _ = report.send(session);
        if let Some((asked, done)) = finaliser
            && asked.recv().is_ok()
        {
            // SAFETY: this thread initialised MPI, and `end` has closed the wire.
            unsafe { (calls.finalize)() };
            let _ = done.send(());
        }
    };
    (std::thread::Builder::new()
        .name("roundel-mpi".to_owned())
        .spawn(run))
    .map_err(|cause| Error::from(cause).context("cannot start a thread"))?;
    poll_until("the start of MPI", policy, || match started.try_recv() {
        Err(TryRecvError::Empty) => None,
        outcome => Some(outcome.unwrap_or_else(|cause| Err(Error::other(cause)))),
    })
}

fn initialise<H: Handle>(
    calls: &'static Calls<H>,
    ours: bool,
    (rank, size): (usize, usize),
    warn_after: Option<Duration>,
) -> Result<&'static dyn Session> {
    let refuse = |kind, message: String| Err(Error::new(kind, message));
    let (mut finalised, mut level, mut place, mut key, mut comm) = (0, 0, (0, 0), 0, H::default());
    // SAFETY: each call is made only in a state of MPI that allows it, from any thread.
    let wire = unsafe {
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
        Wire::new(calls, comm, size)
    };
    let running = Running {
        wire,
        endpoint: OnceLock::new(),
        rank,
        size,
        warn_after,
        // SAFETY: MPI has said that it has this many processes.
        meetings: unsafe { Meetings::new(size) },
        home: Home::here(),
        ended: OnceLock::new(),
    };
    Ok(*SESSION.get_or_init(|| Box::leak(Box::new(running))))
}

/// In place of `MPI_ERRORS_RETURN`, whose value in the standard ABI makes Intel MPI 2021.18 abort.
extern "C" fn return_error<H>(_: *mut H, _: *mut c_int) {}

extern "C" fn before_finalising<H>(_: H, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    crate::error::contain(|| {
        SESSION.get().map(|session| session.end());
    });
    0
}

fn finalise_at_exit() -> (Receiver<()>, Sender<()>) {
    extern "C" fn finalise() {
        crate::error::contain(|| {
            let (Some(session), Some(finaliser)) = (SESSION.get(), FINALISER.get()) else {
                return;
            };
            if !session.home().is_elsewhere() && !session.has_ended() && session.end() {
                let (ask, done) = &*finaliser.channels.lock();
                let _ = ask.send(());
                let _ = done.recv_timeout(10 * PATIENCE_AT_THE_END);
            }
        });
    }
    let ((ask, asked), (tell, done)) = (channel(), channel());
    FINALISER.get_or_init(|| Finaliser {
        channels: Mutex::new((ask, done)),
    });
    // SAFETY: the handler does not unwind.
    unsafe { libc::atexit(finalise) };
    (asked, tell)
}

/// Sleeps a little, and longer the longer that the wait has been.
fn nap(since: Instant) {
    std::thread::sleep((since.elapsed() / 8).min(Duration::from_millis(10)));
}

/// MPI does not say who is missing from its own collectives.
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
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("timed out: {}", waiting()),
                ));
            }
            if interrupt::is_interrupted() {
                return Err(Error::new(
                    ErrorKind::Cancelled,
                    format!("interrupted: {}", waiting()),
                ));
            }
            nap(began);
        }
    })
}

impl<H: Handle> Session for Running<H> {
    fn all_gather(&self, own: &[u8], all: &mut [u8], policy: &WaitPolicy) -> Result<()> {
        let words = self
            .meetings
            .hold(&self.wire, Word::holding(own), |ended| {
                poll_until("the meeting of the hosts", policy, || {
                    ended().map(|ended| ended.then_some(())).transpose()
                })
            })?;
        let gone: Vec<usize> = (0..words.len())
            .filter(|&rank| words[rank].exiting != 0)
            .collect();
        if !gone.is_empty() {
            let verb = if gone.len() == 1 { "has" } else { "have" };
            let message = format!("{} {verb} exited, or finalised MPI", name_ranks(&gone));
            return Err(Error::new(ErrorKind::Abandoned, message).with_ranks(gone));
        }
        for (part, word) in all.chunks_exact_mut(own.len()).zip(&words) {
            part.copy_from_slice(&word.bytes[..own.len()]);
        }
        Ok(())
    }

    fn endpoint(&'static self) -> Result<Arc<Endpoint>> {
        let connect = |port| {
            self.wire.port.get_or_init(|| port);
            Ok(Box::new(&self.wire) as Box<dyn Network>)
        };
        self.endpoint
            .get_or_init(|| Endpoint::open(connect))
            .clone()
    }

    fn home(&self) -> Home {
        self.home
    }

    fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    fn end(&'static self) -> bool {
        *self.ended.get_or_init(|| {
            let met = (self.endpoint()).is_ok_and(|endpoint| self.wait_for_the_others(endpoint));
            let began = Instant::now();
            while !self.wire.close() {
                if began.elapsed() > if met { PATIENCE_AT_THE_END } else { GRACE } {
                    return false;
                }
                nap(began);
            }
            met
        })
    }
}

impl<H: Handle> Running<H> {
    /// Returns whether all processes have come to their end. Another may have hours of work left, so
    /// there is a limit only after a timeout or a loss.
    fn wait_for_the_others(&'static self, endpoint: Arc<Endpoint>) -> bool {
        endpoint.exit();
        (endpoint.troubled).fetch_or(self.meetings.is_under_way(), Relaxed);
        let ((tell, told), shared) = (channel(), endpoint.clone());
        let meet = move || tell.send(self.meet_at_the_end(&shared).is_ok());
        let thread = std::thread::Builder::new().name("roundel-mpi-end".to_owned());
        if thread.spawn(meet).is_err() {
            return false;
        }
        let (began, mut warn_after) = (Instant::now(), self.warn_after);
        loop {
            let is_last = endpoint.troubled.load(Relaxed);
            match told.recv_timeout(PATIENCE_AT_THE_END) {
                Err(RecvTimeoutError::Timeout) if !is_last => {}
                outcome => return outcome == Ok(true),
            }
            let (rank, waited) = (self.rank, began.elapsed());
            if warn_after.take_if(|after| *after <= waited).is_some() {
                let message = format!(
                    "rank {rank} has waited {waited:.1?} to finalise MPI: some rank is still at \
                     work, has ended without finalising it, or cannot be reached"
                );
                // The program's own handler may be gone by now.
                WaitPolicy::default().warn(message, Vec::new());
            }
        }
    }

    /// Keeps the wire moving until every process has sent all that it has, or the wire is closed.
    /// Any call may block for ever if one of them is lost.
    fn meet_at_the_end(&'static self, endpoint: &Endpoint) -> Result<()> {
        let (wire, began) = (&self.wire, Instant::now());
        let wait = |done: &mut dyn FnMut() -> Result<bool>| {
            loop {
                endpoint.warn_of_exit((0..self.size).filter(|&rank| rank != self.rank));
                if done()? {
                    return Ok(());
                }
                if wire.poll() != Activity::Moved {
                    nap(began);
                }
            }
        };
        wait(&mut || wire.enter().map(|_open| wire.has_sent_all()))?;
        // One that is joining instead fails, and comes again later.
        loop {
            let words = self.meetings.hold(wire, Word::EXITING, wait)?;
            if words.iter().all(|word| word.exiting != 0) {
                return Ok(());
            }
        }
    }
}
