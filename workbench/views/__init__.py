"""What users see: the widget, the report and the notebook form of each value. Views draw values, and change none."""
