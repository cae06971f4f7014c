"""Process groups, messages, handshakes and the watchdog."""
