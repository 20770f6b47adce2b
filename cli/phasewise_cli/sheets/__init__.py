"""What `phasewise status` and `phasewise explain` print, as data and as text."""
