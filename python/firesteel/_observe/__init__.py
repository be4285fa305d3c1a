"""What reports and verify mode share: a view of each compile and run, and runs that leave no trace."""
