"""The one generation loop. A method supplies a `Stepper`; everything else is here."""
