"""What ``import domainbed`` gives when there is no checkout: DomainBed's names for our runner."""
