mod property;
mod simulation;
mod stories;
