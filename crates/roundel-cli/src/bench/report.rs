//! The table, in the manner of nccl-tests, and the lines of JSON.

use super::measure::Row;
use super::options::{Collective, Options, name};
use serde_json::json;
use std::io::{Result, Write};

/// A title, a unit and a width.
pub(super) type Column = (&'static str, &'static str, usize);

/// The last two are there only with the floor.
const COLUMNS: [Column; 10] = [
    ("size", "(B)", 12),
    ("count", "(elements)", 12),
    ("type", "", 9),
    ("redop", "", 8),
    ("time", "(us)", 12),
    ("algbw", "(GB/s)", 8),
    ("busbw", "(GB/s)", 8),
    ("#wrong", "", 7),
    ("floor", "(us)", 12),
    ("ratio", "", 6),
];

/// Prints rows as they are measured.
pub(super) struct Report<'a, W> {
    out: W,
    options: &'a Options,
    begun: bool,
    wrong: u64,
}

impl<'a, W: Write> Report<'a, W> {
    pub(super) fn new(out: W, options: &'a Options) -> Self {
        Self {
            out,
            options,
            begun: false,
            wrong: 0,
        }
    }

    pub(super) fn add(&mut self, rows: &[Row]) -> roundel::Result<()> {
        if !std::mem::replace(&mut self.begun, true) {
            heading(&mut self.out, self.options)?;
        }
        for each in rows {
            row(&mut self.out, self.options, each)?;
            self.wrong += each.wrong;
        }
        Ok(())
    }

    /// An error if any row had a wrong element.
    pub(super) fn verdict(self) -> roundel::Result<()> {
        match self.wrong {
            0 => Ok(()),
            wrong => Err(roundel::Error::other(format!(
                "{wrong} elements were wrong"
            ))),
        }
    }
}

fn heading(out: &mut impl Write, options: &Options) -> Result<()> {
    if options.json {
        return Ok(());
    }
    let (collective, transport) = (name(&options.collective), name(&options.transport));
    let uneven = if options.uneven { "uneven " } else { "" };
    let started = if options.started { "started " } else { "" };
    let late = options
        .late
        .map(|late| format!(", late: {late} us"))
        .unwrap_or_default();
    let root = root(options)
        .map(|root| format!(", root: {root}"))
        .unwrap_or_default();
    let memory = options
        .memory()
        .map(|memory| format!(", memory: {}", name(&memory)))
        .unwrap_or_default();
    writeln!(
        out,
        "# {started}{uneven}{collective}, transport: {transport}{memory}, ranks: {}{root}{late}",
        options.ranks
    )?;
    let columns = &COLUMNS[..COLUMNS.len() - if options.floor { 0 } else { 2 }];
    line(out, '#', columns, columns.iter().map(|&(title, ..)| title))?;
    line(out, '#', columns, columns.iter().map(|&(_, unit, _)| unit))
}

fn row(out: &mut impl Write, options: &Options, row: &Row) -> Result<()> {
    let dtype = row.recipe.dtype.name();
    let reduce = row.recipe.reduce.map(|reduce| reduce.name());
    let bytes = row.count * row.recipe.dtype.host_bytes();
    let algorithm = bytes as f64 / row.median_us / 1e3;
    let bus = algorithm * bus_factor(options);
    let floor = row.floor_us.map(|floor| [floor, row.median_us / floor]);
    if !options.json {
        let mut cells = vec![
            bytes.to_string(),
            row.count.to_string(),
            dtype.into(),
            reduce.unwrap_or("none").into(),
        ];
        cells.extend([row.median_us, algorithm, bus].map(|figure| format!("{figure:.2}")));
        cells.push(row.wrong.to_string());
        cells.extend(floor.iter().flatten().map(|figure| format!("{figure:.2}")));
        return line(out, ' ', &COLUMNS, cells.iter().map(String::as_str));
    }
    let mut object = json!({
        "collective": name(&options.collective),
        "transport": name(&options.transport),
        "memory": options.memory().as_ref().map(name),
        "ranks": options.ranks,
        "root": root(options),
        "uneven": options.uneven,
        "started": options.started,
        "late_us": options.late,
        "dtype": dtype,
        "op": reduce,
        "bytes": bytes,
        "count": row.count,
        "calls": row.calls,
        "median_us": row.median_us,
        "algbw_gb_s": algorithm,
        "busbw_gb_s": bus,
        "wrong": row.wrong,
    });
    if let Some([time, ratio]) = floor {
        object["floor_us"] = time.into();
        object["floor_ratio"] = ratio.into();
    }
    writeln!(out, "{object}")
}

fn root(options: &Options) -> Option<usize> {
    options
        .collective
        .has_root()
        .then(|| options.root.unwrap_or(0))
}

/// The bytes that must cross the busiest rank's link for each byte of the message.
fn bus_factor(options: &Options) -> f64 {
    let remote = (options.ranks - 1) as f64 / options.ranks as f64;
    match options.collective {
        Collective::AllReduce => 2.0 * remote,
        collective if collective.has_blocks() => remote,
        _ => 1.0,
    }
}

pub(super) fn line<'a>(
    out: &mut impl Write,
    mark: char,
    columns: &[Column],
    cells: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let pad = |(cell, (.., width)): (&str, &Column)| format!(" {cell:>width$}");
    let cells: String = cells.zip(columns).map(pad).collect();
    writeln!(out, "{mark}{}", cells.trim_end())
}
