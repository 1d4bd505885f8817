"""What everything else stands on: operations as generators, errors, argument checks, the clock."""
