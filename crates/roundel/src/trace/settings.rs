//! What the environment asks for.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use super::{complain, system};

pub(super) const VARIABLE: &str = "ROUNDEL_TRACE";
pub(super) const LIMIT_VARIABLE: &str = "ROUNDEL_TRACE_LIMIT";

/// In MiB: over a million spans, and not more than a browser opens.
const DEFAULT_LIMIT: u64 = 256;

/// Stands for the host's name in the path, as hosts may share a folder but never a clock.
const HOST: &str = "%h";

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) path: PathBuf,
    /// The most bytes that the file may have.
    pub(super) limit: u64,
}

impl Settings {
    pub(super) fn from_env() -> Option<Self> {
        Self::read(std::env::var_os, complain)
    }

    pub(super) fn read(
        variables: impl Fn(&'static str) -> Option<OsString>,
        complain: impl FnOnce(fmt::Arguments<'_>),
    ) -> Option<Self> {
        let variable = |name| variables(name).filter(|value| !value.is_empty());
        let path = variable(VARIABLE)?;
        let path = match path.to_str().filter(|path| path.contains(HOST)) {
            Some(path) => path.replace(HOST, &system::host_name()).into(),
            None => PathBuf::from(path),
        };
        let mebibytes = variable(LIMIT_VARIABLE).map_or(DEFAULT_LIMIT, |text| {
            let number = text.to_str().and_then(|text| text.trim().parse().ok());
            number.filter(|&number| number > 0).unwrap_or_else(|| {
                complain(format_args!(
                    "{LIMIT_VARIABLE}: expected a number of MiB above 0, found {text:?}; \
                     using {DEFAULT_LIMIT}"
                ));
                DEFAULT_LIMIT
            })
        });
        Some(Self {
            // A forked child opens it again, perhaps from another folder.
            path: std::path::absolute(&path).unwrap_or(path),
            limit: (mebibytes.saturating_mul(1 << 20)).min(system::file_size_limit()),
        })
    }
}
