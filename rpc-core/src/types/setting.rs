//! Refuses a setting that is out of range.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use crate::types::Status;

pub(crate) fn within<T>(name: &str, value: T, allowed: RangeInclusive<T>) -> Result<T, Status>
where
    T: PartialOrd + Debug,
{
    if allowed.contains(&value) {
        return Ok(value);
    }
    let (least, most) = allowed.into_inner();
    Err(refused(
        name,
        format_args!("from {least:?} to {most:?}"),
        value,
    ))
}

pub(crate) fn at_least<T: PartialOrd + Debug>(name: &str, value: T, least: T) -> Result<T, Status> {
    if value >= least {
        return Ok(value);
    }
    Err(refused(name, format_args!("at least {least:?}"), value))
}

pub(crate) fn refused(name: &str, allowed: impl std::fmt::Display, value: impl Debug) -> Status {
    Status::invalid_argument(format!("{name} must be {allowed}, not {value:?}"))
}
