"""What a rank does between an assignment and Ready. `Rank.prepare` calls the stages in order."""
