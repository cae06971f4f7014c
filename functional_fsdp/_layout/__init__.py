"""Which part of which weight a rank holds. No process group is needed here."""
