mod checker;
mod fusion;
mod generate;
mod random;
mod regions;
mod structured;
