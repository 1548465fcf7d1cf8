//! The command line of `roundel bench`.

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use roundel::collective::Communicator;
use roundel::tensor::{DType, Reduce};
use roundel::{Error, ErrorKind, Result};

pub(super) const MAX_CALLS: u64 = 10_000_000;
const MAX_SIZE: u64 = 1 << 40;
/// How many calls are timed by default for two ranks, at sizes up to each of these.
const CALLS: [(usize, usize); 5] = [
    (4 << 10, 20_000),
    (64 << 10, 4_000),
    (1 << 20, 600),
    (16 << 20, 60),
    (usize::MAX, 12),
];

#[derive(Args)]
pub(crate) struct Options {
    /// What to time
    pub(super) collective: Collective,

    /// What the ranks are
    #[arg(long, default_value = "threads")]
    pub(super) transport: Transport,

    /// Where the buffers of processes lie [default: private]
    #[arg(long)]
    memory: Option<MemoryKind>,

    /// Be one rank of a launcher's job, instead of starting the processes
    #[arg(long)]
    pub(super) join: bool,

    /// How many ranks take part
    #[arg(long, default_value_t = 2, value_parser = count(Communicator::MAX_THREADS as u64))]
    pub(super) ranks: usize,

    /// Bytes in a rank's larger buffer, with K, M or G for powers of 1024
    #[arg(long, value_delimiter = ',', default_value = "4,4K,64K,1M,16M", value_parser = parse_size)]
    #[arg(allow_negative_numbers = true)]
    sizes: Vec<usize>,

    /// Element types; several take turns in one run
    #[arg(long, value_delimiter = ',', default_value = "f32")]
    #[arg(value_parser = one_of::<DType>(DType::ALL.iter().map(|dtype| dtype.name())))]
    dtype: Vec<DType>,

    /// Reductions; several take turns in one run [default: sum]
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = one_of::<Reduce>(Reduce::ALL.iter().map(|reduce| reduce.name())))]
    op: Vec<Reduce>,

    /// The root of reduce, gather, scatter or broadcast [default: 0]
    #[arg(long)]
    pub(super) root: Option<usize>,

    /// Use the uneven form, with blocks in the ratio 1 : 2 : 3 and so on
    #[arg(long)]
    pub(super) uneven: bool,

    /// Start each call and then wait for it, instead of making a blocking one
    #[arg(long)]
    pub(super) started: bool,

    /// Have the last rank come this many microseconds late, and time each call from its arrival
    #[arg(long, value_name = "MICROSECONDS", value_parser = count(1_000_000))]
    pub(super) late: Option<usize>,

    /// Timed calls for each line [default: from 20000 down to 5, by size and ranks]
    #[arg(long, value_parser = count(MAX_CALLS))]
    calls: Option<usize>,

    /// Also time the floor: a bare f32 sum of the same bytes by two spinning ranks
    #[arg(long)]
    pub(super) floor: bool,

    /// Print one JSON object a line instead of a table
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    Broadcast,
    AllToAll,
    Permute,
    SendReceive,
    Barrier,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Transport {
    Threads,
    Processes,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum MemoryKind {
    /// Ordinary memory, which other processes cannot reach
    Private,
    /// The communicator's shared heap
    Shared,
}

impl Collective {
    fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub(super) fn has_root(self) -> bool {
        matches!(
            self,
            Self::Reduce | Self::Gather | Self::Scatter | Self::Broadcast
        )
    }

    /// Whether its larger buffer holds a block for each rank.
    pub(super) fn has_blocks(self) -> bool {
        use Collective::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
        matches!(
            self,
            ReduceScatter | AllGather | Gather | Scatter | AllToAll
        )
    }

    pub(super) fn is_in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast)
    }
}

impl Options {
    /// Refuses flags that make no sense together, and sizes that would exhaust the memory.
    pub(super) fn check(&self) -> Result<()> {
        let Self {
            collective, ranks, ..
        } = *self;
        let invalid = |message| Err(Error::new(ErrorKind::InvalidArgument, message));
        let flags = [
            ("--op", !self.op.is_empty(), collective.reduces()),
            ("--root", self.root.is_some(), collective.has_root()),
            ("--uneven", self.uneven, collective.has_blocks()),
            ("--floor", self.floor, collective == Collective::AllReduce),
            (
                "--started",
                self.started,
                collective != Collective::SendReceive,
            ),
        ];
        if let Some((flag, ..)) = flags.iter().find(|&&(_, given, applies)| given && !applies) {
            return invalid(format!("{flag} does not apply to {}", name(&collective)));
        }
        let given = [("--memory", self.memory.is_some()), ("--join", self.join)];
        if let Some((flag, _)) = given.iter().find(|(_, given)| *given)
            && self.transport == Transport::Threads
        {
            return invalid(format!("{flag} needs --transport processes"));
        }
        let most = Communicator::MAX_PROCESSES;
        if self.transport == Transport::Processes && ranks > most {
            return invalid(format!(
                "--ranks is at most {most} with processes, found {ranks}"
            ));
        }
        if let Some(root) = self.root.filter(|&root| root >= ranks) {
            return invalid(format!(
                "--root must be below --ranks, which is {ranks}; found {root}"
            ));
        }
        if collective == Collective::SendReceive && ranks < 2 {
            return invalid("send-receive needs at least 2 ranks".to_owned());
        }
        if self.floor && self.late.is_some() {
            return invalid("--floor does not apply with --late".to_owned());
        }
        if self.floor && ranks != 2 {
            return invalid(format!("--floor needs --ranks 2, found {ranks}"));
        }
        // A rank that a launcher has bound sees only its own share of the cores.
        if self.floor && !self.join && std::thread::available_parallelism()?.get() < 2 {
            return invalid("--floor needs 2 cores to spin on, found 1".to_owned());
        }
        self.check_memory()
    }

    fn check_memory(&self) -> Result<()> {
        let size = self.sizes().iter().copied().max().unwrap_or(0);
        let own_floor = self.floor && self.transport == Transport::Processes;
        let buffers = self.ranks * (1 + usize::from(own_floor || !self.collective.is_in_place()));
        check_memory(buffers, size)
    }

    /// Where the buffers lie, if there is a choice.
    pub(super) fn memory(&self) -> Option<MemoryKind> {
        (self.transport == Transport::Processes).then(|| self.memory.unwrap_or(MemoryKind::Private))
    }

    pub(super) fn sizes(&self) -> &[usize] {
        match self.collective {
            Collective::Barrier => &[0],
            _ => &self.sizes,
        }
    }

    /// Every element type, with every reduction if the collective has one.
    pub(super) fn variants(&self) -> Vec<(DType, Option<Reduce>)> {
        let reductions = match self.op.is_empty() {
            true => vec![self.collective.reduces().then_some(Reduce::Sum)],
            false => self.op.iter().copied().map(Some).collect(),
        };
        let pairs = |&dtype| reductions.iter().map(move |&reduce| (dtype, reduce));
        self.dtype.iter().flat_map(pairs).collect()
    }

    pub(super) fn calls(&self, size: usize) -> usize {
        let (_, usual) = CALLS[CALLS.partition_point(|&(most, _)| most < size)];
        // Late calls take about a third of a second for each line.
        let usual = self.late.map_or(usual, |late| usual.min(300_000 / late));
        self.calls
            .unwrap_or((usual / self.ranks.div_ceil(2)).max(5))
    }
}

/// A value as it is spelled on the command line.
pub(super) fn name(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().to_owned()
}

pub(super) fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn one_of<T>(names: impl Iterator<Item = &'static str>) -> impl TypedValueParser<Value = T>
where
    T: std::str::FromStr<Err = Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

pub(super) fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let malformed = "expected a whole number of bytes, such as 4096, 64K, 1M or 2G";
    let scale = match unit.to_ascii_uppercase().as_str() {
        _ if digits.is_empty() => return Err(malformed),
        "" | "B" => 1,
        "K" | "KIB" => 1 << 10,
        "M" | "MIB" => 1 << 20,
        "G" | "GIB" => 1 << 30,
        _ => return Err(malformed),
    };
    let size = digits
        .parse()
        .ok()
        .and_then(|number: usize| number.checked_mul(scale));
    size.filter(|&size| size as u64 <= MAX_SIZE)
        .ok_or("the largest size is 1024G")
}

/// Refuses buffers that the host has no room for.
pub(super) fn check_memory(buffers: usize, size: usize) -> Result<()> {
    match available_mebibytes() {
        Some(available) if (size as u64 * buffers as u64) >> 20 > available => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "{buffers} buffers of {size} bytes do not fit in the {available} MiB available"
            ),
        )),
        _ => Ok(()),
    }
}

/// Linux grants more memory than it has, and kills the process that uses it, so ask first.
fn available_mebibytes() -> Option<u64> {
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = lines.split_once("MemAvailable:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}
