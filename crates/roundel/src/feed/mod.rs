//! Infeed and outfeed: queues of buffers between the host and a device, bounded in bytes.
//!
//! A sender reserves room, and fills pooled memory in place or by a copy. The receiver gets that
//! very memory as a [`Buffer`](crate::buffer::Buffer), and the room is free again when the buffer is.
//! Items arrive once each, in the order in which they were sent.
//!
//! ```
//! use roundel::{device::Device, feed::Feed, task::Pool, tensor::Shape};
//!
//! let pool = Pool::builder().workers(1).build()?;
//! let device = Device::cpu(pool.spawner()).build();
//! let infeed = Feed::infeed(&device).budget(1024).build()?;
//! let outfeed = Feed::outfeed(&device).build()?;
//! let (batch, scalar) = (Shape::of::<f32>([64])?, Shape::of::<f32>([])?);
//!
//! let loader = infeed.clone();
//! std::thread::spawn(move || {
//!     loader.close_after(|| {
//!         for step in 0..10 {
//!             let mut slot = loader.reserve(&batch)?;
//!             slot.view::<&mut [f32]>()?.fill(step as f32);
//!             slot.push()?;
//!         }
//!         Ok(())
//!     })
//! });
//!
//! while let Some(batch) = infeed.pop()? {
//!     let sum = |batch: &[f32], sum: &mut f32| *sum = batch.iter().sum();
//!     let [sum] = device.execute("sum").read(&batch).outputs([&scalar]).run(sum)?;
//!     outfeed.push(&sum)?; // Does not wait for the sum.
//! }
//! outfeed.close();
//!
//! let mut total = 0.0;
//! while let Some(sum) = outfeed.pop()? {
//!     total += sum.view::<f32>()?[0];
//! }
//! assert_eq!(total, 64.0 * 45.0);
//! # Ok::<(), roundel::Error>(())
//! ```

mod builder;
mod handle;
mod item;
mod items;
mod lane;
#[cfg(all(test, roundel_loom))]
mod loom_tests;
mod pool;
mod prefetch;
mod queue;
mod slot;

pub use builder::FeedBuilder;
pub use handle::{Feed, FeedStats};
pub use items::Items;
pub use slot::Slot;
