//! The protocol that commands and the Python client speak to the daemon.
