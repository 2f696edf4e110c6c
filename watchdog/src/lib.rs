//! PID 1 for containers that stop themselves. All of it is in this package's binaries; the library
//! is empty, and is there so that the controller can depend on the package and embed them.
