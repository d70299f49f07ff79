"""Time-ordered logs: schema, inference, fitting, scoring, incidents and live watching."""
