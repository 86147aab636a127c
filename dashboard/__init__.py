"""The Streamlit dashboard. It reads the log and never imports torch."""
