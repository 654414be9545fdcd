mod inventories;
mod readers;
mod records;
mod tools;
