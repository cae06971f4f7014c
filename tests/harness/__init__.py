"""What the tests share: processes, programs, the unsharded reference and stand-ins. Its own tests are here too."""
