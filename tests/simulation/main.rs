//! The real filesystem, cache, policy and predictors on a simulated clock, link and disk.
//! Every run follows from its seed, and its seconds are simulated ones.

mod disk;
mod formats;
mod guessing;
mod planning;
mod power_cuts;
mod random_jobs;
mod ranges;
mod scattered;
mod streams;
mod subtrees;
mod world;
