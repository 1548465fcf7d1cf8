//! `roundel bench infeed`: an infeed beside a bare copy, and a fed loop beside one on resident data.

mod cpu;
mod cuda;
mod driver;
mod measure;

use super::options::{MAX_CALLS, check_memory, count, name, parse_size};
use super::report::{Column, line};
use clap::{Args, ValueEnum};
use measure::{Row, Target, measure, slots};
use roundel::task::Pool;
use roundel::{Error, ErrorKind, Result};
use serde_json::json;
use std::io::Write;

const COLUMNS: [Column; 8] = [
    ("size", "(B)", 12),
    ("bare", "(GB/s)", 9),
    ("infeed", "(GB/s)", 9),
    ("ratio", "", 6),
    ("resident", "(us)", 12),
    ("fed", "(us)", 12),
    ("ratio", "", 6),
    ("#wrong", "", 7),
];

#[derive(Args)]
#[group(id = "infeed-options")]
pub(crate) struct Options {
    /// What is fed
    #[arg(long, default_value = "cpu")]
    device: Kind,

    /// Which GPU, as the driver numbers them [default: 0]
    #[arg(long)]
    gpu: Option<usize>,

    /// Bytes in an item, with K, M or G for powers of 1024
    #[arg(long, value_delimiter = ',', default_value = "64K,1M,16M,64M", value_parser = parse_size)]
    #[arg(allow_negative_numbers = true)]
    sizes: Vec<usize>,

    /// Items in each timed round [default: 1G in all, and from 64 to 2000]
    #[arg(long, value_parser = count(MAX_CALLS))]
    items: Option<usize>,

    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Cpu,
    Cuda,
}

pub(super) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    if options.gpu.is_some() && options.device != Kind::Cuda {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            "--gpu needs --device cuda",
        ));
    }
    // An item has a word for its number, and at least one more.
    let sizes = options.sizes.iter().map(|size| (size / 4).max(2) * 4);
    for size in sizes.clone() {
        check_memory(3 * slots(size) + 2, size)?;
    }
    let pool = Pool::builder().build()?;
    let target: Box<dyn Target> = match options.device {
        Kind::Cpu => Box::new(cpu::Cpu::new(pool.spawner())),
        Kind::Cuda => Box::new(cuda::Gpu::open(pool.spawner(), options.gpu.unwrap_or(0))?),
    };
    if !options.json {
        writeln!(out, "# infeed, device: {}", target.device())?;
        line(out, '#', &COLUMNS, COLUMNS.iter().map(|&(title, ..)| title))?;
        line(out, '#', &COLUMNS, COLUMNS.iter().map(|&(_, unit, _)| unit))?;
    }
    let mut wrong = 0;
    for size in sizes {
        let items = options.items.unwrap_or(((1 << 30) / size).clamp(64, 2000));
        let row = measure(&*target, size, items)?;
        target.device().trim_memory();
        print(out, options, size, items, &row)?;
        wrong += row.wrong;
    }
    match wrong {
        0 => Ok(()),
        _ => Err(Error::other(format!("{wrong} results were wrong"))),
    }
}

fn print(
    out: &mut impl Write,
    options: &Options,
    size: usize,
    items: usize,
    row: &Row,
) -> Result<()> {
    let [bare, infeed] = [row.bare_us, row.infeed_us].map(|time| size as f64 / time / 1e3);
    let figures = [
        ("bare_gb_s", bare),
        ("infeed_gb_s", infeed),
        ("infeed_ratio", infeed / bare),
        ("resident_us", row.resident_us),
        ("fed_us", row.fed_us),
        ("fed_ratio", row.fed_us / row.resident_us),
    ];
    if !options.json {
        let mut cells = vec![size.to_string()];
        cells.extend(figures.map(|(_, figure)| format!("{figure:.2}")));
        cells.push(row.wrong.to_string());
        return Ok(line(out, ' ', &COLUMNS, cells.iter().map(String::as_str))?);
    }
    let mut object = json!({
        "device": name(&options.device),
        "bytes": size,
        "items": items,
        "passes": row.passes,
        "wrong": row.wrong,
    });
    for (key, figure) in figures {
        object[key] = figure.into();
    }
    Ok(writeln!(out, "{object}")?)
}
