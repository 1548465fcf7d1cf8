//! An infeed between two threads, beside crossbeam's bounded channel carrying fresh `Vec`s.
//!
//! Both hold the same number of items. The sender writes every byte, and the receiver reads every byte.
//! The two are pinned to a core each. Run under `taskset -c 0` to have them share one.

use std::hint::black_box;
use std::time::{Duration, Instant};

use roundel::device::Device;
use roundel::feed::Feed;
use roundel::task::Pool;
use roundel::tensor::Shape;
use roundel_benches::{compare, pin};

struct Stream {
    item_bytes: usize,
    capacity: usize,
    items: usize,
}

impl Stream {
    fn words(&self) -> usize {
        black_box(self.item_bytes / size_of::<u64>())
    }

    /// Times the stream. `send` makes an item of one repeated word, and `receive` sums the next item.
    fn time(&self, send: impl Fn(u64) + Sync, receive: impl Fn() -> u64 + Sync) -> Duration {
        let (numbers, words) = (|| 1..=self.items as u64, self.words() as u64);
        let start = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                pin(0);
                numbers().for_each(&send);
            });
            scope.spawn(|| {
                pin(1);
                numbers().for_each(|number| assert_eq!(receive(), number * words));
            });
        });
        start.elapsed()
    }
}

#[inline(never)]
fn sum(words: &[u64]) -> u64 {
    words.iter().sum()
}

fn main() {
    let pool = Pool::builder().workers(1).build().unwrap();
    let device = Device::cpu(pool.spawner()).build();
    for (item_bytes, capacity, items) in [
        (64, 16, 100_000),
        (64, 1024, 100_000),
        (4 << 10, 64, 20_000),
        (1 << 20, 4, 500),
        (1 << 20, 16, 500),
    ] {
        let stream = Stream {
            item_bytes,
            capacity,
            items,
        };
        let words = stream.words();
        let shape = Shape::of::<u64>([words]).unwrap();
        let feed = Feed::infeed(&device)
            .budget(stream.capacity * item_bytes)
            .build()
            .unwrap()
            .without_zeroing();
        // Waits once before any thread is pinned.
        feed.pop_until(Instant::now()).unwrap_err();
        let fill = |number| {
            let mut slot = feed.reserve(&shape).unwrap();
            slot.view::<&mut [u64]>().unwrap().fill(number);
            slot.push().unwrap();
        };
        let pop = || sum(&feed.pop().unwrap().unwrap().view().unwrap());
        let (sender, receiver) = crossbeam_channel::bounded::<Vec<u64>>(capacity);
        compare(
            &format!("{item_bytes} B items, room for {capacity}"),
            items,
            &mut [
                ("infeed", &mut || stream.time(fill, pop)),
                ("crossbeam, fresh Vecs", &mut || {
                    let send = |number| sender.send(vec![number; words]).unwrap();
                    stream.time(send, || sum(&receiver.recv().unwrap()))
                }),
            ],
        );
    }
}
