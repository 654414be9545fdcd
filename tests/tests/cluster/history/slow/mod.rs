mod readers;
mod records;
mod roll_calls;
mod tools;
