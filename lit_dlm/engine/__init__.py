"""The engine. A method supplies a `Stepper`; everything else is here."""
