//! The `napbox` command.

fn main() {
    napbox::cli::main()
}
