//! The variables of the trace.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::settings::{LIMIT_VARIABLE, Settings};
use super::system;
use crate::fuzz::Input;

pub(crate) fn settings(input: &mut Input) -> bool {
    let mut path = input.pick(&["t.json", "/a/%h/%h.json", "%", ""]).into();
    let mut limit = input.word().to_string().into_bytes();
    input.damage(&mut path);
    input.damage(&mut limit);
    let variable = |name| {
        let value = if name == LIMIT_VARIABLE {
            &limit
        } else {
            &path
        };
        Some(OsString::from_vec(value.clone()))
    };
    let mut complained = false;
    let Some(settings) = Settings::read(variable, |_| complained = true) else {
        assert_eq!(path, b"");
        return false;
    };
    assert!(settings.path.is_absolute());
    if let Ok(path) = str::from_utf8(&path) {
        let expected = std::path::absolute(path.replace("%h", &system::host_name()));
        assert_eq!(settings.path, expected.unwrap());
    }
    let number = String::from_utf8_lossy(&limit).trim().parse::<u128>();
    let number = (number.ok()).filter(|number| (1..1 << 64).contains(number));
    assert_eq!(complained, number.is_none() && !limit.is_empty());
    let bytes = (number.unwrap_or(256) << 20).min(system::file_size_limit().into());
    assert_eq!(u128::from(settings.limit), bytes);
    !complained
}
