//! Ranks that are killed, and ranks that just exit.

use std::sync::mpsc::channel;
use std::thread::{sleep, spawn};
use std::time::Duration;

use roundel::ErrorKind::Abandoned;
use roundel::collective::{Op, Route};
use roundel::{Communicator, Error, Reduce};

use super::harness::{Child, Part, ensemble, finish, patient, pause, say, scene};
use super::tools::{assert_works, descriptors, eventually, fork_idler};
use crate::conformance::buffers::{device, failure, shape};
use crate::conformance::{assert_error, pattern, pattern_sum, side_channel};

#[track_caller]
fn assert_died(error: &Error, rank: usize) {
    assert_error(error, Abandoned, &[rank], &format!("rank {rank} has died"));
}

/// Kills one and lets the others finish, while any forked child of the victim is still alive.
fn kill(victim: usize, mut ranks: Vec<Child>) {
    let victim = ranks.remove(victim);
    victim.kill();
    finish(ranks);
}

#[test]
fn a_death_reaches_every_kind_of_parked_wait_though_a_forked_child_lives() {
    for victim in [0, 5] {
        let play = |part: Part| {
            let comm = part.join();
            let (reversed, mut large) =
                (comm.split(Some(0), -(part.rank as i64)), vec![0u8; 1 << 20]);
            let reversed = reversed.unwrap().unwrap();
            if part.rank == victim {
                fork_idler();
            }
            say("waiting");
            let error = match (part.rank + 6 - victim) % 6 {
                0 => return pause(),
                1 => comm.barrier().unwrap_err(),
                2 => comm.receive(Route::any().tag(1), &mut [0]).unwrap_err(),
                3 => comm.send(victim, &large).unwrap_err(),
                4 => comm.start_receive(part.rank, [0]).wait().unwrap_err().error,
                _ => {
                    let (error, text) = (
                        reversed.broadcast(&mut large, 2).unwrap_err(),
                        format!("rank {victim} has died"),
                    );
                    return assert_error(&error, Abandoned, &[5 - victim], &text);
                }
            };
            assert_died(&error, victim);
            assert_died(&comm.barrier().unwrap_err(), victim);
        };
        scene(play, |stage| {
            let ranks = stage.start_all(6);
            ranks.iter().for_each(|rank| rank.expect("waiting"));
            // Most runs then find them parked. Either order must work.
            sleep(Duration::from_millis(20));
            kill(victim, ranks);
        });
    }
}

#[test]
fn a_group_without_the_dead_rank_goes_on() {
    let play = |part: Part| {
        let comm = part.join();
        let others = comm.split((part.rank != 0).then_some(0), 0).unwrap();
        say("split");
        let Some(others) = others else { return pause() };
        assert_died(&comm.barrier().unwrap_err(), 0);
        assert_works(&side_channel(&others));
        assert_works(&comm.group(&[2, 1], "survivors").unwrap());
    };
    scene(play, |stage| {
        let ranks = stage.start_all(3);
        ranks.iter().for_each(|rank| rank.expect("split"));
        kill(0, ranks);
    });
}

#[test]
fn a_buffer_whose_sender_dies_fails_with_its_name() {
    let play = |part: Part| {
        let (comm, (_pool, device)) = (part.join(), device());
        if part.rank == 0 {
            return pause();
        }
        let buffer = comm.receive_buffer(0, &device, shape("i32[50000]"));
        say("has its handle");
        assert_died(&failure(&buffer.unwrap()), 0);
    };
    scene(play, |stage| {
        let ranks = stage.start_all(2);
        ranks[1].expect("has its handle");
        kill(0, ranks);
    });
}

/// Moves data that differs in each turn until that fails, and checks every success.
fn churn(comm: &Communicator, data: &mut [i32], form: &str) -> Error {
    let (rank, size, count) = (comm.rank(), comm.size(), data.len());
    let before = (rank + size - 1) % size;
    let inputs = [pattern(rank, count), vec![1; count]];
    let expected = match form {
        "ring" => [pattern(before, count), vec![1; count]],
        _ => [pattern_sum(size, count), vec![size as i32; count]],
    };
    let (mut sent, mut turn) = (comm.allocate(count).unwrap(), 0);
    comm.barrier().unwrap();
    say("churning");
    loop {
        data.copy_from_slice(&inputs[turn]);
        let outcome = match form {
            "ring" => {
                sent.copy_from_slice(data);
                let sending = comm.start_send((rank + 1) % size, sent);
                let received = comm.receive(before, data).map(drop);
                sent = sending.wait().unwrap_or_else(|failed| failed.value);
                received
            }
            "split" => comm
                .split(Some(0), 0)
                .and_then(|group| group.unwrap().all_reduce(data, Reduce::Sum)),
            _ => comm.all_reduce(data, Reduce::Sum),
        };
        match outcome {
            Ok(()) => assert!(data == expected[turn], "a success with wrong data"),
            Err(error) => return error,
        }
        turn ^= 1;
    }
}

#[test]
fn a_death_at_any_moment_of_a_copy_is_an_error_and_never_wrong_data() {
    let cases = [
        ("private", 1),
        ("private", 300_000),
        ("heap", 300_000),
        ("ring", 100),
        ("ring", 300_000),
        ("split", 1),
    ];
    for (form, count) in cases {
        let play = |part: Part| {
            let comm = part.join();
            let (mut private, mut heap) = (vec![0; count], comm.allocate(count).unwrap());
            let data = if form == "heap" {
                &mut heap
            } else {
                &mut private[..]
            };
            let error = churn(&comm, data, form);
            assert!(error.to_string().contains("has died"), "{error}");
            say(format_args!("{:?}", error.ranks()));
        };
        scene(play, |stage| {
            for attempt in 0..6 {
                let mut ranks = stage.with_new_job().start_all(3);
                ranks.iter().for_each(|rank| rank.expect("churning"));
                sleep(Duration::from_micros(3700 * attempt as u64));
                ranks.remove(attempt % 3).kill();
                ranks
                    .iter()
                    .for_each(|rank| rank.expect(&format!("[{}]", attempt % 3)));
                finish(ranks);
            }
        });
    }
}

#[test]
fn a_death_while_joining_is_named_though_a_forked_child_has_the_socket() {
    for victim in [0, 2] {
        let play = |part: Part| {
            if part.rank == victim {
                std::thread::spawn(|| {
                    pause();
                    fork_idler();
                    say("forked");
                });
            }
            assert_died(&part.try_join(patient()).unwrap_err(), victim);
        };
        scene(play, |stage| {
            let ranks: Vec<_> = (0..3).map(|rank| stage.start(rank, 4)).collect();
            ranks.iter().for_each(Child::wait_until_admitted);
            ranks[victim].resume();
            ranks[victim].expect("forked");
            kill(victim, ranks);
        });
    }
}

/// Rank 0 is stopped meanwhile, so it hears of the death first and of rank 2 next.
#[test]
fn a_rank_that_comes_just_after_a_death_is_told_of_it() {
    let play = |part: Part| assert_died(&part.try_join(patient()).unwrap_err(), 1);
    scene(play, |stage| {
        let [host, victim] = [0, 1].map(|rank| stage.start(rank, 3));
        victim.wait_until_admitted();
        host.stop();
        victim.kill();
        let late = stage.start(2, 3);
        eventually(|| !descriptors(late.id(), "socket:").is_empty());
        host.wake();
        finish([host, late]);
    });
}

/// The victim is stopped before the last rank comes, so it dies while the others are being started.
#[test]
fn a_death_at_the_end_of_a_join_is_named() {
    let play = |part: Part| assert_died(&part.try_join(patient()).unwrap_err(), 2);
    scene(play, |stage| {
        let mut ranks: Vec<_> = (0..3).map(|rank| stage.start(rank, 4)).collect();
        ranks[2].wait_until_admitted();
        ranks[2].stop();
        ranks.push(stage.start(3, 4));
        ranks.iter().for_each(Child::wait_until_admitted);
        kill(2, ranks);
    });
}

#[test]
fn a_rank_that_exits_after_its_last_call_fails_nobody() {
    for drops_communicator in [true, false] {
        let play = |part: Part| {
            let comm = part.join();
            let others = comm.split((part.rank != 0).then_some(0), 0).unwrap();
            let mut data = pattern(part.rank, 200_000);
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert!(data == pattern_sum(3, 200_000));
            let Some(others) = others else {
                (1..3).for_each(|rank| comm.start_send(rank, [7]).token().wait().unwrap());
                return if !drops_communicator {
                    std::mem::forget(comm)
                };
            };
            pause();
            // Either order of this and the news of the exit must work.
            sleep(Duration::from_millis(20));
            comm.send(3 - part.rank, &[8]).unwrap();
            for (source, expected) in [(0, 7), (3 - part.rank, 8)] {
                let mut word = [0];
                comm.receive(source, &mut word).unwrap();
                assert_eq!(word, [expected]);
            }
            others.barrier().unwrap();
            let how = if drops_communicator {
                "its communicator was dropped"
            } else {
                "its process exited"
            };
            assert_error(&comm.barrier().unwrap_err(), Abandoned, &[0], how);
        };
        scene(play, |stage| {
            let mut ranks = stage.start_all(3);
            ranks.remove(0).finish();
            ranks.iter().for_each(Child::resume);
            finish(ranks);
        });
    }
}

#[test]
fn a_rank_that_exits_with_a_call_unfinished_ends_the_group() {
    ensemble(2, |part| {
        let comm = part.join();
        if part.rank == 0 {
            return drop(comm.start_in_place(&Op::all_reduce(Reduce::Sum), vec![0; 1 << 20]));
        }
        eventually(|| comm.allocate::<u8>(1).is_err());
        let error = comm
            .all_reduce(&mut vec![0; 1 << 20], Reduce::Sum)
            .unwrap_err();
        assert_error(&error, Abandoned, &[0], "exited with calls unfinished");
    });
}

/// The later call that ends must not hide the earlier one that has not.
#[test]
fn a_rank_that_exits_while_another_thread_is_in_a_long_send_is_named() {
    let play = |part: Part| {
        let (waiting, heard) = channel();
        let policy = patient().warn_after(Duration::from_millis(1));
        let policy = policy.on_warning(move |warning| {
            if warning.message.starts_with("send") {
                let _ = waiting.send(());
            }
        });
        let comm: &_ = Box::leak(Box::new(part.try_join(policy).unwrap()));
        let mut large = vec![0u8; 1 << 20];
        if part.rank == 0 {
            pause();
            let error = comm.receive(1, &mut large).unwrap_err();
            return assert_error(&error, Abandoned, &[1], "calls unfinished");
        }
        spawn(move || comm.send(0, &large));
        heard.recv().unwrap();
        comm.send(Route::rank(0).tag(1), &[1]).unwrap();
    };
    scene(play, |stage| {
        let [receiver, sender] = [0, 1].map(|rank| stage.start(rank, 2));
        sender.finish();
        receiver.resume();
        receiver.finish();
    });
}

/// That leaves a cell of the receiver's inbox claimed, and never filled.
#[test]
fn a_rank_that_exits_in_the_middle_of_a_short_send_is_named() {
    extern "C" fn exit(_: i32) {
        say("done");
        std::process::exit(0);
    }
    ensemble(2, |part| {
        let comm = part.join();
        let mut data = comm.allocate::<u8>(100).unwrap();
        comm.barrier().unwrap();
        if part.rank == 0 {
            let error = comm.receive(1, &mut data).unwrap_err();
            return assert_error(&error, Abandoned, &[1], "calls unfinished");
        }
        // SAFETY: the slice has its page to itself. The next read of it ends the process, from a
        // copy, which holds no lock that the handler needs.
        unsafe {
            libc::signal(libc::SIGSEGV, exit as *const () as usize);
            libc::mprotect(data.as_mut_ptr().cast(), data.len(), libc::PROT_NONE);
        }
        panic!("the send returned {:?}", comm.send(0, &data));
    });
}
