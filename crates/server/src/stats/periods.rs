//! Divides a span of time into periods, in UTC.

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ToSpan, Zoned};
use slipway_messages::stats::StatsPeriod;

const MAX_PERIODS: usize = 1000;

/// The start of each period, and then the end of the last.
pub fn boundaries(
    period: StatsPeriod,
    from: Option<Timestamp>,
    to: Option<Timestamp>,
    now: Timestamp,
) -> Result<Vec<Timestamp>, String> {
    let (step, default_count): (Span, i64) = match period {
        StatsPeriod::Hour => (1.hour(), 24),
        StatsPeriod::Day => (1.day(), 30),
        StatsPeriod::Week => (1.week(), 12),
        StatsPeriod::Month => (1.month(), 12),
    };
    let to = to.unwrap_or(now);
    if from.is_some_and(|from| from >= to) {
        return Err("from must be before to, which is now by default.".to_owned());
    }
    let divide = || {
        let mut boundary = match from {
            Some(from) => start(period, from)?,
            None => start(period, to.checked_sub(1.nanosecond())?)?
                .checked_sub(step * (default_count - 1))?,
        };
        let mut boundaries = vec![boundary.timestamp()];
        while boundary.timestamp() < to && boundaries.len() <= MAX_PERIODS + 1 {
            boundary = boundary.checked_add(step)?;
            boundaries.push(boundary.timestamp());
        }
        Ok::<_, jiff::Error>(boundaries)
    };
    match divide() {
        Ok(boundaries) if boundaries.len() > MAX_PERIODS + 1 => {
            Err(format!("from and to may be at most {MAX_PERIODS} periods apart."))
        }
        Ok(boundaries) if boundaries[0] >= Timestamp::UNIX_EPOCH => Ok(boundaries),
        _ => Err("from and to must lie between the years 1970 and 9998.".to_owned()),
    }
}

fn start(period: StatsPeriod, time: Timestamp) -> Result<Zoned, jiff::Error> {
    let time = time.to_zoned(TimeZone::UTC);
    let day = time.start_of_day()?;
    match period {
        StatsPeriod::Hour => day.checked_add(i64::from(time.hour()).hours()),
        StatsPeriod::Day => Ok(day),
        StatsPeriod::Week => {
            day.checked_sub(i64::from(day.weekday().to_monday_zero_offset()).days())
        }
        StatsPeriod::Month => day.first_of_month(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_cover_the_span_and_are_bounded() {
        let at = |text: &str| text.parse::<Timestamp>().unwrap();
        let now = at("2030-03-06T10:30:00Z");
        let hours = boundaries(StatsPeriod::Hour, None, None, now).unwrap();
        assert_eq!((hours.len(), hours[24]), (25, at("2030-03-06T11:00:00Z")));
        let weeks = boundaries(StatsPeriod::Week, Some(at("2030-03-03T23:00:00Z")), None, now);
        let mondays = ["02-25", "03-04", "03-11"].map(|day| at(&format!("2030-{day}T00:00:00Z")));
        assert_eq!(weeks.unwrap(), mondays);
        for (from, to) in
            [(Some(now), None), (Some(Timestamp::MIN), None), (None, Some(Timestamp::MAX))]
        {
            assert!(boundaries(StatsPeriod::Month, from, to, now).is_err());
        }
    }
}
