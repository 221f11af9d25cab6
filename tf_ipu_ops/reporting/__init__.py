"""What users see of the pass: `explain`, reports, tables and pictures."""
