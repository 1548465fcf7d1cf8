//! Waits that would otherwise be silent. One at a time, as they depend on the process being idle.

#![cfg(all(target_os = "linux", not(roundel_loom)))]

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{scope, spawn};
use std::time::{Duration, Instant};

use roundel::collective::Op;
use roundel::meet::HandOff;
use roundel::task::{AsyncCell, Token};
use roundel::{Communicator, ErrorKind, Feed, Runtime, Shape, WaitPolicy};

const WARN_AFTER: Duration = Duration::from_millis(200);
/// Several looks come after the warning would be due.
const LONG: Duration = Duration::from_millis(800);

struct Rig {
    policy: WaitPolicy,
    runtime: Runtime,
    warnings: Mutex<Receiver<String>>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (sender, warnings) = channel();
        let policy = (WaitPolicy::default().warn_after(WARN_AFTER))
            .on_warning(move |warning| drop(sender.send(warning.to_string())));
        let runtime = Runtime::builder().workers(2).wait_policy(policy.clone());
        Self {
            policy,
            runtime: runtime.build().unwrap(),
            warnings: warnings.into(),
            _turn,
        }
    }

    /// Requires a warning with `words` while `wait` blocks for longer and longer.
    #[track_caller]
    fn assert_warns(&self, words: &[&str], wait: impl Fn(Instant)) {
        let heard = (0..7).find_map(|tries| {
            wait(Instant::now() + LONG * (1 << tries));
            self.warnings.lock().unwrap().try_recv().ok()
        });
        let heard = heard.expect("there was no warning");
        assert!(words.iter().all(|word| heard.contains(word)), "{heard}");
        self.assert_silent();
    }

    #[track_caller]
    fn assert_silent(&self) {
        assert_eq!(self.warnings.lock().unwrap().try_recv().ok(), None);
    }
}

fn compute() {
    let end = Instant::now() + LONG;
    while Instant::now() < end {}
}

fn send(feed: &Feed) {
    (feed.push_slice(&Shape::of::<u8>([1]).unwrap(), &[7u8])).unwrap();
}

fn send_and_panic(feed: Feed) {
    send(&feed);
    std::panic::resume_unwind(Box::new("bad file"));
}

#[test]
fn either_side_of_a_mistyped_key_is_told_both_keys() {
    let rig = Rig::new();
    for producer_waits in [false, true] {
        let table = HandOff::with_wait_policy(3, rig.policy.clone());
        let (offer, claim) = (table.key("grads").offer(1, ()), table.key("gards").claim());
        rig.assert_warns(
            &["step 3", "grads", "gards"],
            |until| match producer_waits {
                true => drop(offer.wait_until(until)),
                false => drop(claim.wait_until(until)),
            },
        );
        assert_eq!(*table.key("grads").claim().wait().unwrap(), 1);
    }
}

#[test]
fn a_hand_off_waits_for_a_computation_in_silence() {
    let rig = Rig::new();
    let table = HandOff::with_wait_policy(0, rig.policy.clone());
    let _early = table.key("second").offer(2, ());
    scope(|scope| {
        scope.spawn(|| {
            compute();
            drop(table.key("first").offer(1, ()));
        });
        assert_eq!(*table.key("first").claim().wait().unwrap(), 1);
    });
    rig.assert_silent();
}

#[test]
fn a_thread_that_waits_behind_its_own_usage_is_told() {
    let rig = Rig::new();
    let device = &rig.runtime.devices()[0];
    let buffer = device.copy_from(&[1u8]).unwrap();
    let usage = buffer.usage().unwrap();
    let increment = |values: &mut [u8]| values[0] += 1;
    let next = device
        .execute("first")
        .donate(buffer)
        .run(increment)
        .unwrap();
    let last = device
        .execute("second")
        .donate(next)
        .run(increment)
        .unwrap();
    rig.assert_warns(&["donation of u8[1] on cpu:0", "usage"], |until| {
        drop(last.ready().unwrap().wait_until(until));
    });
    drop(usage);
    assert_eq!(last.to_vec::<u8>().unwrap(), [3]);

    let _usage = last.usage().unwrap();
    let released = last.start_release().unwrap().unwrap();
    rig.assert_warns(&["release of u8[1]"], |until| {
        drop(released.wait_until(until))
    });
}

#[test]
fn a_release_waits_for_other_readers_in_silence() {
    let rig = Rig::new();
    let device = &rig.runtime.devices()[0];
    let buffer = device.copy_from(&[1u8]).unwrap();
    let slow = |_: &[u8]| std::thread::sleep(LONG);
    drop(device.execute("slow").read(&buffer).run(slow).unwrap());
    let (usage, (taken, has_taken)) = (buffer.usage().unwrap(), channel());
    let reader = spawn(move || {
        let input = usage.input().unwrap();
        taken.send(()).unwrap();
        slow(input.bytes().unwrap());
    });
    has_taken.recv().unwrap();
    buffer.release().unwrap();
    reader.join().unwrap();
    rig.assert_silent();
}

#[test]
fn the_last_handle_hears_of_its_producers_panic() {
    let rig = Rig::new();
    for feed in [&rig.runtime.infeeds()[0], &rig.runtime.outfeeds()[0]] {
        let theirs = feed.clone();
        let producer = spawn(move || send_and_panic(theirs));
        assert!(feed.pop().unwrap().is_some());
        let error = feed.pop_until(Instant::now() + 100 * LONG).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panicked);
        producer.join().unwrap_err();

        send(feed);
        assert!(feed.pop().unwrap().is_some());
        assert_eq!(feed.try_pop().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_receivers_panic_fails_no_other() {
    let rig = Rig::new();
    let feed = &rig.runtime.infeeds()[0];
    let theirs = feed.clone();
    spawn(move || drop(theirs.try_pop().unwrap()))
        .join()
        .unwrap_err();
    assert_eq!(feed.try_pop().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_panic_is_a_warning_while_another_handle_could_send() {
    let rig = Rig::new();
    for feed in [&rig.runtime.infeeds()[0], &rig.runtime.outfeeds()[0]] {
        let (theirs, _spare) = (feed.clone(), feed.clone());
        spawn(move || send_and_panic(theirs)).join().unwrap_err();
        feed.pop().unwrap();
        rig.assert_warns(&["a producer panicked"], |until| {
            assert_eq!(
                feed.pop_until(until).unwrap_err().kind(),
                ErrorKind::Timeout
            );
        });
    }
}

#[test]
fn an_outfeed_warns_only_once_its_threads_have_ended() {
    let rig = Rig::new();
    let feed = &rig.runtime.outfeeds()[0];
    scope(|scope| {
        let producer = scope.spawn(|| {
            send(feed);
            std::thread::sleep(LONG);
            send(feed);
        });
        (0..2).for_each(|_| drop(feed.pop().unwrap()));
        rig.assert_silent();
        producer.join().unwrap();
    });
    rig.assert_warns(&["no other thread is left"], |until| {
        drop(feed.pop_until(until))
    });
}

#[test]
fn an_outfeed_warns_if_only_ended_tasks_and_its_receiver_have_sent() {
    let rig = Rig::new();
    let feed = &rig.runtime.outfeeds()[0];
    let assert_warns = || {
        rig.assert_warns(&["no other thread is left"], |until| {
            drop(feed.pop_until(until))
        })
    };
    assert_warns();
    let theirs = feed.clone();
    rig.runtime.spawner().spawn(move || {
        send(&theirs);
        Ok(())
    });
    feed.pop().unwrap();
    send(feed);
    feed.pop().unwrap();
    assert_warns();
}

#[test]
fn a_thread_that_waits_for_what_only_it_could_set_is_told() {
    let rig = Rig::new();
    let spawner = rig.runtime.spawner();
    let (resolver, cell) = AsyncCell::<u8>::pending();
    let (buffer, writer) = rig.runtime.devices()[0]
        .allocate(Shape::of::<u8>([1]).unwrap())
        .unwrap();
    let later = cell.then(spawner, |&value| Ok(value));
    for token in [cell.token(), later.token(), &buffer.ready().unwrap()] {
        rig.assert_warns(&["waits for a cell"], |until| {
            spawner.enter(|| drop(token.wait_until(until)))
        });
    }
    resolver.resolve(1);
    writer.finish();
    assert_eq!(later.wait().unwrap(), &1);
}

#[test]
fn a_cell_waits_for_work_in_silence() {
    let rig = Rig::new();
    let spawner = rig.runtime.spawner();
    let wait = |token: &Token| {
        spawner
            .enter(|| token.wait_until(Instant::now() + 100 * LONG))
            .unwrap()
    };
    let sleep = || std::thread::sleep(LONG);
    wait(spawner.spawn(move || Ok([sleep()])).token());
    let ranks = Communicator::threads(2).unwrap();
    scope(|scope| {
        scope.spawn(|| {
            sleep();
            ranks[1].barrier().unwrap();
        });
        let barrier = ranks[0].start_in_place(&Op::barrier(), [0u8; 0]);
        wait(barrier.token());
    });
    let (resolver, computed) = Token::pending();
    spawn(move || {
        compute();
        resolver.resolve(());
    });
    wait(&computed);
    rig.assert_silent();
}

#[test]
fn an_execution_that_waits_for_a_later_one_is_told() {
    let rig = Rig::new();
    let device = &rig.runtime.devices()[0];
    rig.assert_warns(&["waits for a cell"], |until| {
        let own = device.clone();
        let wait = move || drop(own.execute("later").run(|| ()).unwrap().wait_until(until));
        // This thread has no policy of the runtime's, and so keeps quiet.
        device.execute("earlier").run(wait).unwrap().wait().unwrap();
    });
}
