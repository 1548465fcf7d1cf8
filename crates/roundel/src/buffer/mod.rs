//! Tracked buffers, and the executions that read and write them.
//!
//! A [`Buffer`] is a shape, memory on a device, a *definition* event and any number of *usages*.
//! Its handle exists before its data does, so the host can issue work far ahead: each step starts
//! when the events it depends on have passed, and an error takes the path the data would have taken.
//!
//! ```
//! use roundel::{device::Device, task::Pool, tensor::Shape};
//!
//! let pool = Pool::builder().workers(2).build()?;
//! let device = Device::cpu(pool.spawner()).build();
//! let (vector, scalar) = (Shape::of::<f32>([2])?, Shape::of::<f32>([])?);
//!
//! fn gradient(weights: &[f32], grads: &mut [f32], loss: &mut f32) {
//!     *loss = weights.iter().map(|w| w * w / 2.0).sum();
//!     grads.copy_from_slice(weights);
//! }
//!
//! let weights = device.copy_from(&[6f32, 8.0])?;
//! let [grads, loss] = device.execute("grad").read(&weights).outputs([vector, scalar]).run(gradient)?;
//!
//! // This writes in place, so it starts only when "grad" has finished reading.
//! let weights = device.execute("sgd").donate(weights).read(&grads).run(
//!     |weights: &mut [f32], grads: &[f32]| {
//!         weights.iter_mut().zip(grads).for_each(|(w, g)| *w -= 0.5 * g);
//!     },
//! )?;
//!
//! // Nothing has blocked until here.
//! assert_eq!(loss.to_vec::<f32>()?, [50.0]);
//! assert_eq!(*weights.view::<f32>()?, [3.0, 4.0]);
//! # Ok::<(), roundel::Error>(())
//! ```

mod access;
mod copy;
mod donation;
mod execute;
mod export;
mod external;
mod handle;
mod holder;
mod import;
mod read;
mod storage;
mod usage;
mod writer;

pub use access::{Input, Output};
pub(crate) use copy::Part;
pub use donation::Donation;
pub use execute::{Append, Donor, Execution, Outcome, Param, Results, Step};
pub use export::Export;
pub use external::{ExternalRef, View};
pub use handle::Buffer;
pub use import::{CopyReason, Import, Imported, Placement};
pub use read::Leaf;
pub use usage::Usage;
pub use writer::Writer;
