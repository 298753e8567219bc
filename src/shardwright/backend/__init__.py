"""From a routine to fast code for one device."""
