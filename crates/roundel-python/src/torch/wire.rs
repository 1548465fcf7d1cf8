//! The network between hosts, as queues that the threads of `roundel/torch/_gloo.py` serve.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use pyo3::prelude::*;
use roundel::__private::network::{Network, Packet, Port, Room};
use roundel::{Error, ErrorKind, Result};

use crate::lock;

/// The last message to a peer. No packet begins like this.
static FAREWELL: [u8; 64] = [0xff; 64];

/// A packet and its destination, or `None` after the last.
type Outgoing = Option<(usize, Packet)>;

struct Outbox(Sender<Outgoing>);

impl Network for Outbox {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let closed = |_| Error::new(ErrorKind::Closed, "Gloo has been shut down");
        self.0.send(Some((to, packet))).map_err(closed)
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        _ = self.0.send(None);
    }
}

/// Memory that stays where it is for as long as this lives, or until it is delivered.
#[pyclass(frozen, module = "roundel._native", name = "TorchParcel")]
pub(super) struct Parcel {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    size: usize,
    room: Mutex<Option<Room>>,
    _packet: Option<Packet>,
}

impl Parcel {
    fn to_send(packet: Packet) -> Self {
        Self {
            address: packet.as_ptr() as usize,
            size: packet.len(),
            room: Mutex::default(),
            _packet: Some(packet),
        }
    }
}

/// One process's end of the network.
#[pyclass(frozen, module = "roundel._native", name = "TorchWire")]
pub(super) struct Wire {
    port: Port,
    outgoing: Mutex<Receiver<Outgoing>>,
    ender: Sender<Outgoing>,
}

impl Wire {
    pub(super) fn new(port: Port) -> (Self, Box<dyn Network>) {
        let (ender, outgoing) = channel();
        let (outbox, outgoing) = (Box::new(Outbox(ender.clone())), Mutex::new(outgoing));
        (
            Self {
                port,
                outgoing,
                ender,
            },
            outbox,
        )
    }
}

#[pymethods]
impl Wire {
    /// Waits for a packet to send, and its destination. `None` means that there will be no more.
    fn next(&self, py: Python<'_>) -> Option<(usize, Parcel)> {
        let (to, packet) = py.detach(|| lock(&self.outgoing).recv().ok())??;
        Some((to, Parcel::to_send(packet)))
    }

    /// The last thing to send to a peer.
    fn farewell(&self) -> Parcel {
        let mut room = self.port.room(FAREWELL.len());
        room.copy_from_slice(&FAREWELL);
        Parcel::to_send(room.into())
    }

    /// Memory to receive any packet into.
    fn room(&self) -> Parcel {
        let mut room = self.port.room(Port::MAX_PACKET);
        Parcel {
            address: room.as_mut_ptr() as usize,
            size: room.len(),
            room: Mutex::new(Some(room)),
            _packet: None,
        }
    }

    /// Takes what has been received into a room. Returns false if that was a farewell.
    fn deliver(&self, parcel: &Parcel) -> bool {
        let room = lock(&parcel.room).take();
        let packet = room.filter(|room| !room.starts_with(&FAREWELL));
        packet.map(|room| self.port.deliver(room)).is_some()
    }

    /// Ends the group, unless `rank` had left it.
    fn lost(&self, rank: usize, reason: String) {
        self.port.lost(rank, Error::new(ErrorKind::System, reason));
    }

    /// Tells the other hosts that this process is exiting, and sends nothing after that.
    fn exit(&self, py: Python<'_>) {
        py.detach(|| self.port.exit());
        _ = self.ender.send(None);
    }
}
