//! When and where executions run.

use std::sync::Barrier;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use roundel::buffer::{Input, Output};
use roundel::task::Token;

use crate::execute::increment;
use crate::*;

#[test]
fn a_device_runs_one_execution_at_a_time() {
    let pool = Pool::builder().workers(4).build().unwrap();
    let (device, running) = (
        Device::cpu(pool.spawner()).build(),
        Arc::new(AtomicUsize::new(0)),
    );
    let issue = || {
        let running = running.clone();
        let alone = move || {
            assert_eq!(running.fetch_add(1, SeqCst), 0);
            std::thread::yield_now();
            running.fetch_sub(1, SeqCst);
        };
        device.execute("alone").run(alone).unwrap()
    };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| Token::all(&[(); 200].map(|()| issue())).wait().unwrap());
        }
    });
}

#[test]
fn two_devices_run_at_the_same_time() {
    let (pool, _) = pooled();
    let both = Arc::new(Barrier::new(2));
    let done = [both.clone(), both].map(|both| {
        let device = Device::cpu(pool.spawner()).build();
        device.execute("meet").run(move || _ = both.wait()).unwrap()
    });
    Token::all(&done).wait().unwrap();
}

#[test]
fn a_waiting_execution_holds_up_neither_the_device_nor_a_worker() {
    let pool = Pool::builder().workers(1).max_spares(0).build().unwrap();
    let device = Device::cpu(pool.spawner()).build();
    let (gate, writer) = pending(&device);
    let first = device.execute("first").donate(gate).run(increment).unwrap();
    device
        .execute("second")
        .run(|| define(writer, &[1, 2, 3]))
        .unwrap();
    assert_eq!(values(&first), [2, 3, 4]);
}

#[test]
fn a_chain_goes_on_in_the_task_that_released_it() {
    let (tasks, device) = manual();
    let (mut state, writer) = pending(&device);
    for _ in 0..10 {
        state = device.execute("link").donate(state).run(increment).unwrap();
    }
    writer.finish();
    tasks.jobs.try_recv().unwrap().run();
    assert!(state.ready().unwrap().is_resolved());
    assert_eq!(values(&state), [10; 3]);
}

#[test]
fn a_busy_device_gives_way_to_another_on_the_same_worker() {
    let (tasks, busy) = manual();
    let other = Device::cpu(&tasks.spawner).build();
    let [.., last] = [(); 1000].map(|()| busy.execute("busy").run(|| ()).unwrap());
    let overtook = other
        .execute("other")
        .run(move || assert!(!last.is_resolved()))
        .unwrap();
    tasks.run();
    overtook.wait().unwrap();
}

#[test]
fn a_waiter_may_block_on_the_devices_next_execution() {
    for workers in [1, 2] {
        let pool = Pool::builder().workers(workers).build().unwrap();
        let device = Device::cpu(pool.spawner()).build();
        let (gate, writer) = pending(&device);
        let first = device.execute("first").donate(gate).run(increment).unwrap();
        let (sender, receiver) = mpsc::channel();
        first.ready().unwrap().on_ready(move |_| {
            let second = device
                .execute("second")
                .donate(first)
                .run(increment)
                .unwrap();
            sender.send(values(&second)).unwrap();
        });
        writer.finish();
        assert_eq!(receiver.recv().unwrap(), [2; 3]);
    }
}

#[test]
fn a_waiter_of_one_result_may_block_on_the_others() {
    let (tasks, device) = manual();
    let input = device.copy_from(&[1]).unwrap();
    let execution = device
        .execute("two")
        .read(&input)
        .outputs([shape("i32[1]"), shape("i32[1]")]);
    let [first, second] = execution
        .run(|_: Input, _: Output, second: &mut i32| *second = 2)
        .unwrap();
    let (second, seen) = (Arc::new(second), Arc::new(AtomicUsize::new(0)));
    let input_free = input.start_release().unwrap().unwrap();
    for event in [&first.ready().unwrap(), input_free.token()] {
        let (second, seen) = (second.clone(), seen.clone());
        event.on_ready(move |_| {
            _ = seen.fetch_add(usize::from(second.ready().unwrap().is_resolved()), SeqCst)
        });
    }
    tasks.run();
    assert_eq!((seen.load(SeqCst), values(&second)), (2, vec![2]));
}

#[test]
fn a_closure_that_would_wait_for_its_own_device_gets_an_error() {
    let (pool, device) = pooled();
    let other = Device::cpu(pool.spawner()).build();
    let wait_for = |inner: Device| {
        let nested = move || {
            inner
                .execute("inner")
                .output(shape("i32[1]"))
                .run(increment)?
                .to_vec::<i32>()
                .map(drop)
        };
        device.execute("outer").run(nested).unwrap().wait()
    };
    assert_fails(
        wait_for(device.clone()),
        ErrorKind::InvalidState,
        "an execution cannot wait for i32[1]",
    );
    wait_for(other).unwrap();
}

#[test]
fn a_closure_may_wait_for_an_earlier_execution_that_has_yet_to_publish() {
    /// Its destructor holds up the publishing of the execution that read it last.
    #[repr(C, align(16))]
    struct Lingering([i32; 1], Arc<Barrier>);
    impl AsRef<[i32]> for Lingering {
        fn as_ref(&self) -> &[i32] {
            &self.0
        }
    }
    impl Drop for Lingering {
        fn drop(&mut self) {
            roundel::task::blocking(|| self.1.wait());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
    let (_pool, device) = pooled();
    let second_has_started = Arc::new(Barrier::new(2));
    let data = Lingering([5], second_has_started.clone());
    let input = device.import(shape("i32[1]")).share(data).unwrap().buffer;
    let (open, gate) = mpsc::channel();
    let copy = move |from: &i32, to: &mut i32| *to = from + gate.recv().unwrap_or(0);
    let first = device.execute("first").read(&input).output(input.shape());
    let first = first.run(copy).unwrap();
    let second = device.execute("second").run(move || {
        second_has_started.wait();
        first.to_vec::<i32>().map(|found| assert_eq!(found, [6]))
    });
    drop(input);
    open.send(1).unwrap();
    second.unwrap().wait().unwrap();
}

#[test]
fn racing_executions_that_each_read_what_the_other_donates_never_wait_for_each_other() {
    let (_pool, device) = pooled();
    for _ in 0..20 {
        let [a, b, filler] = [(); 3].map(|()| device.copy_from(&[1]).unwrap());
        let start = Barrier::new(2);
        let issue = |read, donated| {
            // The filler keeps the two operands far apart in time.
            let execution = device.execute("cross").variadic().read(read);
            let execution = (0..2000).fold(execution, |it, _| it.read(&filler));
            start.wait();
            execution.donate(donated).run_untyped(|_, _| ()).ok()
        };
        let issued = std::thread::scope(|scope| {
            let other = scope.spawn(|| issue(&a, &b));
            [issue(&b, &a), other.join().unwrap()]
        });
        assert!(issued.iter().any(Option::is_none), "both were accepted");
        for (_, done) in issued.into_iter().flatten() {
            done.wait().unwrap();
        }
    }
}

#[test]
fn issued_work_completes_on_a_pool_that_has_shut_down_or_an_executor_that_runs_on_the_spot() {
    struct OnTheSpot;
    impl Executor for OnTheSpot {
        fn execute(&self, job: Job) {
            job.run();
        }
    }
    let shut_down = pooled().1;
    for device in [shut_down, Device::cpu(&Spawner::new(OnTheSpot)).build()] {
        let (mut state, writer) = pending(&device);
        for _ in 0..20_000 {
            state = device.execute("link").donate(state).run(increment).unwrap();
        }
        // Issued from inside an execution, these are all queued at once.
        let inner = device.clone();
        let flood =
            move || (0..20_000).try_for_each(|_| inner.execute("idle").run(|| ()).map(drop));
        device
            .execute("flood")
            .run(move || Ok(flood()?))
            .unwrap()
            .wait()
            .unwrap();
        writer.finish();
        assert_eq!(values(&state), [20_000; 3]);
    }
}

/// A register of a random program, which is `None` in the model once it has failed.
type Model = Option<i32>;

fn mix(target: i32, source: i32) -> i32 {
    target.wrapping_mul(31).wrapping_add(source)
}

/// Applies one operation to two different registers, and to their models.
fn step(
    operation: u8,
    target: &mut (Buffer, Model),
    source: &(Buffer, Model),
    devices: &[Device],
) -> roundel::Result<()> {
    let device = target.0.device().clone();
    let copy = (*source.0.device() != device)
        .then(|| source.0.copy_to(&device))
        .transpose()?;
    let execution = device
        .execute("random")
        .read(copy.as_ref().unwrap_or(&source.0));
    *target = match operation {
        0 => (
            execution
                .donate(&target.0)
                .run(|_: Input, _: Output| Err(boom()))?,
            None,
        ),
        1..4 => (
            device.copy_from(&[i32::from(operation)])?,
            Some(operation.into()),
        ),
        4..8 => (
            source.0.copy_to(&devices[usize::from(operation % 2)])?,
            source.1,
        ),
        8..12 => {
            let fresh = execution
                .output(shape("i32[1]"))
                .run(|from: &i32, to: &mut i32| *to = mix(*from, 1))?;
            (fresh, source.1.map(|from| mix(from, 1)))
        }
        _ => {
            let updated = execution
                .donate(&target.0)
                .run(|from: &i32, to: &mut i32| *to = mix(*to, *from))?;
            (
                updated,
                target.1.zip(source.1).map(|(to, from)| mix(to, from)),
            )
        }
    };
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_programs_give_what_running_them_in_order_would(
        program in prop::collection::vec((0..32u8, 0..4usize, 1..4usize), 0..200),
        held_back: bool,
    ) {
        let (pool, first) = pooled();
        let devices = [first, Device::cpu(pool.spawner()).id(1).build()];
        let (gate, writer) = devices[0].allocate(shape("i32[1]")).unwrap();
        let mut registers = [0, 1, 0, 1].map(|at| (gate.copy_to(&devices[at]).unwrap(), Some(0)));
        let mut writer = Some(writer);
        writer.take_if(|_| !held_back).into_iter().for_each(Writer::finish);
        for (operation, target, distance) in program {
            let [target, source] = registers.get_disjoint_mut([target, (target + distance) % 4]).unwrap();
            step(operation, target, source, &devices).unwrap();
        }
        writer.into_iter().for_each(Writer::finish);
        for (buffer, model) in registers {
            prop_assert_eq!(buffer.to_vec::<i32>().ok(), model.map(|value| vec![value]));
        }
        drop((gate, pool));
        prop_assert_eq!(devices.each_ref().map(in_use), [0, 0]);
    }
}
