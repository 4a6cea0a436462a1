"""Everything that touches google-adk or gepa."""
