mod checkpoints;
mod commands;
mod detached;
mod files;
mod lifecycle;
mod one_off;
