"""One file per subject. Each defines tabs, inspector sections and so on with the decorators of `views.plugins`."""
