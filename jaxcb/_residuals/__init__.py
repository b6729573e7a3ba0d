"""What `def_fwd` leaves for a rule. Only this package knows what a ticket is."""
