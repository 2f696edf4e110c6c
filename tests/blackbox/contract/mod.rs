mod any_path;
mod checkpoints;
mod commands;
mod detached;
mod files;
mod images;
mod lifecycle;
mod one_off;
